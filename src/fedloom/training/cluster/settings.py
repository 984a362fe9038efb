"""What a user asks of a cluster."""

from dataclasses import KW_ONLY, dataclass

from fedloom.errors import SettingError, whole_number

SECONDS_FOR_ROOM = 120
"""How long an actor may wait for CPUs."""


@dataclass(frozen=True)
class Ray:
    """Train on a Ray cluster: `fl.Simulation(..., workers=fl.Ray())`. It needs the extra `ray`.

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
