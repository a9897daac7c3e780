"""What runs inside Inductor. It takes seconds to import, so callers do that late."""
