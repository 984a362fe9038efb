"""Federated algorithms, each composed of a client optimizer, a client rule, an aggregator and a server rule."""

from fedloom.algorithms.algorithm import Algorithm
from fedloom.algorithms.averaging import fedadagrad, fedadam, fedavg, fedavgm, fedprox, fedsgd, fedyogi
from fedloom.algorithms.ccvr import calibrate
from fedloom.algorithms.client import Client, ClientResult, ClientStart
from fedloom.algorithms.control_variates import scaffold
from fedloom.algorithms.ditto import ditto
from fedloom.algorithms.fedbuff import fedbuff
from fedloom.algorithms.feddyn import feddyn
from fedloom.algorithms.fedfa import fedfa
from fedloom.algorithms.fedgen import fedgen
from fedloom.algorithms.fedlc import fedlc
from fedloom.algorithms.fedmix import fedmix, naivemix
from fedloom.algorithms.fedntd import fedntd
from fedloom.algorithms.fedproto import fedproto
from fedloom.algorithms.fedrep import fedrep
from fedloom.algorithms.fedsam import fedsam
from fedloom.algorithms.initial import KeepInitial
from fedloom.algorithms.mimelite import mimelite
from fedloom.algorithms.moon import moon
from fedloom.algorithms.normalised import fednova
from fedloom.algorithms.personal import fedbn, fedper, personalize
from fedloom.algorithms.qffl import qffl
from fedloom.algorithms.rules import ClientRule, ServerRule, Turnout

__all__ = [
    "Algorithm",
    "Client",
    "ClientResult",
    "ClientRule",
    "ClientStart",
    "KeepInitial",
    "ServerRule",
    "Turnout",
    "calibrate",
    "ditto",
    "fedadagrad",
    "fedadam",
    "fedavg",
    "fedavgm",
    "fedbn",
    "fedbuff",
    "feddyn",
    "fedfa",
    "fedgen",
    "fedlc",
    "fedmix",
    "fednova",
    "fedntd",
    "fedper",
    "fedproto",
    "fedprox",
    "fedrep",
    "fedsam",
    "fedsgd",
    "fedyogi",
    "mimelite",
    "moon",
    "naivemix",
    "personalize",
    "qffl",
    "scaffold",
]
