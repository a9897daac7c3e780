// How the C++ wrapper crosses the C boundary. Of this file, plugins use only Fail and GiveUp:
// nothing in `detail`, and nothing elsewhere that takes a Session, is part of the API.
#pragma once

#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include "graphopt/plugin/abi.h"

namespace graphopt::plugin {
inline namespace v1 {
namespace detail {

// The host knows why. It is no std::exception, so that a plugin's own handlers let it pass.
struct Stopped {};

struct Refusal {
  GraphoptFailure kind;
  std::string message;
};

struct Session {
  const GraphoptApi* api = nullptr;
  GraphoptSession* handle = nullptr;

  template <class Function, class... Arguments>
  auto operator()(Function GraphoptApi::* function, Arguments... arguments) const {
    const auto check = [this] {
      if (api->has_failed(handle) != 0) throw Stopped();
    };
    if constexpr (std::is_void_v<decltype((api->*function)(handle, arguments...))>) {
      (api->*function)(handle, arguments...);
      check();
    } else {
      const auto result = (api->*function)(handle, arguments...);
      check();
      return result;
    }
  }
};

// For `body(session, call)`, which must outlive the callback.
template <class Body>
GraphoptCallback Borrow(Body& body) {
  const auto run = [](const GraphoptApi* api, GraphoptSession* handle, void* data,
                      GraphoptCall call) noexcept {
    try {
      (*static_cast<Body*>(data))(Session{api, handle}, call);
    } catch (const Refusal& refusal) {
      api->fail(handle, refusal.kind, refusal.message.c_str());
    } catch (const std::exception& error) {
      api->fail(handle, GRAPHOPT_FAULT, error.what());
    } catch (...) {  // After Stopped, the host keeps the cause that it has.
      api->fail(handle, GRAPHOPT_FAULT, "an exception that is no std::exception");
    }
  };
  return {run, &body, nullptr};
}

template <class Body>
GraphoptCallback HandOver(Body body) {
  GraphoptCallback callback = Borrow(*new Body(std::move(body)));
  callback.release = [](void* data) { delete static_cast<Body*>(data); };
  return callback;
}

}  // namespace detail

// The call is wrong: PyTorch would raise too.
[[noreturn]] inline void Fail(std::string message) {
  throw detail::Refusal{GRAPHOPT_INVALID, std::move(message)};
}

// The call may be right, but this rule cannot tell. The graph stays as it is, with a remark.
[[noreturn]] inline void GiveUp(std::string message) {
  throw detail::Refusal{GRAPHOPT_UNDECIDED, std::move(message)};
}

}  // namespace v1
}  // namespace graphopt::plugin
