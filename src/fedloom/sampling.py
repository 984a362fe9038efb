"""Samplers: which clients take part in a round. Pass one as `Simulation(sampler=...)`."""

from fedloom.training.sampling import Cyclic, Poisson, Sampler, Uniform, Weighted

__all__ = ["Cyclic", "Poisson", "Sampler", "Uniform", "Weighted"]
