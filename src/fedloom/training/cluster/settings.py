"""What a user asks of a cluster."""

from dataclasses import KW_ONLY, dataclass

from fedloom.engines.device import CPU, Device
from fedloom.errors import SettingError, whole_number

SECONDS_FOR_ROOM = 120
"""How long an actor may wait for CPUs."""


@dataclass(frozen=True)
class Ray:
    """Train on a Ray cluster: `fl.Simulation(..., workers=fl.Ray())`. It needs the extra `ray`.

    Each actor loads its own framework and sends its own sum, so give it several `cores` on large machines. With
    `device="gpu"` each reserves one GPU. Results repeat exactly for the same `actors` and `cores`. Your process
    evaluates, adds any noise and writes the run's folder. It also runs `Watch`, aggregators that need every update,
    and your own that lack `merge`, so under those each update crosses the network. Clients that bring down three
    actors in a row end the run, and so does finding no room for two minutes.

    If Ray's token authentication is on, give every machine the same `RAY_AUTH_TOKEN`. A head that `ray start` of Ray
    2.61 starts asks the cloud providers' metadata addresses where it is, and tells Ray's server once that statistics
    are off. A cluster that fedloom starts does neither, and ends with your process.

    Args:
        actors: How many worker processes share a round's clients. None is as many as the cluster has room for.
        cores: The CPUs that each one reserves, and so the clients that it trains side by side.
        address: The head of a running cluster, as `"host:port"`, or `"auto"` on one of its machines. None is
            the cluster that this process has joined or that `RAY_ADDRESS` names, or else a new one that
            only this machine can reach.
    """

    actors: int | None = None
    _: KW_ONLY
    cores: int = 1
    address: str | None = None

    def __post_init__(self) -> None:
        if self.actors is not None:
            object.__setattr__(self, "actors", whole_number("actors", self.actors))
        object.__setattr__(self, "cores", whole_number("cores", self.cores))
        if self.address is not None and (not isinstance(self.address, str) or not self.address):
            raise SettingError(f'address must be "host:port" or "auto", not {self.address!r}.')
        if "://" in (self.address or ""):
            raise SettingError(
                f"address cannot be {self.address!r}: Ray Client is not supported. Run the program on one of the "
                'cluster\'s machines, with address="auto".'
            )


def check_device(device: Device | None) -> None:
    if device not in (None, CPU, Device("gpu")):
        raise SettingError(
            f'On Ray, device must be "cpu" or "gpu", not "{device}": each actor is given one GPU.'
        )
