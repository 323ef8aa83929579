"""A job's status has its card's sensors, in the right units."""

from typing import Any

from .processes import Failure
from .ranks import ENDLESS, ranks_of
from .session import Session, metrics_of
from .training import Jobs

# Wide enough for any card, and too narrow for a value in another unit.
PLAUSIBLE = {
    "utilization": (0, 1),
    "memory_used_bytes": (1 << 20, 1 << 40),
    "temperature_celsius": (5, 110),
    "power_watts": (5, 2000),
    "power_limit_watts": (20, 2000),
    "clock_mhz": (100, 4000),
}


def sensors(session: Session) -> str:
    words = Jobs(session, []).recipe(device="cuda", precision="f32", ranks=1, **ENDLESS)
    with session.launch(words) as (launch, job):

        def readings() -> dict[str, Any]:
            return dict(ranks_of(session, job)[0].get("gpu", {}))

        launch.wait_until(lambda: metrics_of(job), "its first step")
        launch.wait_until(readings, "the sensors were read")
        found = {name: value for name, value in readings().items() if value is not None}
    for name, (least, most) in PLAUSIBLE.items():
        if not least <= found.get(name, least) <= most:
            raise Failure(f"{name} is {found[name]}")
    if not found:
        raise Failure("NVML told nothing")
    return ", ".join(f"{name} {value}" for name, value in found.items())
