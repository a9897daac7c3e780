"""Times a step of ours beside the fastest of its peers, for several models."""

import statistics
from dataclasses import dataclass

import torch

from peers import Step
from timing import take_turns

_ROUNDS = 21


@dataclass(frozen=True)
class Race:
    kind: str
    model: str
    ours: Step
    peers: dict[str, Step]
    trains: bool = False


def warm_up(race: Race) -> Race:
    with torch.set_grad_enabled(race.trains):
        for step in (race.ours, *race.peers.values()):
            step()
    return race


def speed_up(race: Race, seconds: float) -> float:
    with torch.set_grad_enabled(race.trains):
        rounds = take_turns([race.ours, *race.peers.values()], seconds, _ROUNDS)
    # Neighbours in time share the machine's load, so their ratio is steadier than either.
    ratios = {
        peer: statistics.median(times[i] / times[0] for times in rounds)
        for i, peer in enumerate(race.peers, start=1)
    }
    fastest = min(ratios, key=ratios.__getitem__)
    ours = statistics.median(times[0] for times in rounds) * 1e6
    print(f"  {race.model:14}{ours:10.0f} us{ratios[fastest]:7.2f}x on {fastest}", flush=True)
    return ratios[fastest]


def run(races: list[Race], seconds: float) -> dict[str, dict[str, float]]:
    results = {}
    for kind in dict.fromkeys(race.kind for race in races):
        print(kind)
        ratios = {race.model: speed_up(race, seconds) for race in races if race.kind == kind}
        results[kind] = ratios | {"mean": statistics.geometric_mean(ratios.values())}
        print(f"  {'mean':27}{results[kind]['mean']:7.2f}x")
    return results
