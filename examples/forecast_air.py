"""Forecast six hours of fine dust from the last day's readings, with one client for each of Beijing's stations.

python examples/forecast_air.py                 # on readings that it makes up
python examples/forecast_air.py --data FOLDER   # the PRSA_Data_*.csv files of UCI's Beijing Multi-Site Air Quality
"""

import argparse
import sys

import fedloom as fl  # isort: skip  (before Keras, so that Keras starts on JAX)

import keras
import numpy as np
import pyarrow as pa

TIME = ["year", "month", "day", "hour"]
READINGS = ["PM10", "NO2", "TEMP", "DEWP", "WSPM"]
HOURS, AHEAD = 24, 6


def made_up_station(seed, hours=1500):
    rng, times = np.random.default_rng(seed), np.datetime64("2016-01-01T00") + np.arange(hours)
    dust = (
        80
        + 40 * np.sin(np.arange(hours) * np.pi / 12)
        + np.convolve(rng.normal(0, 4, hours), [1] * 9, "same")
    )
    parts = {name: [getattr(time, name) for time in times.tolist()] for name in TIME}
    return pa.table(parts | {name: rng.normal(size=hours) for name in READINGS} | {"PM2.5": dust})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", help="a folder with one table a station")
    parser.add_argument("--rounds", type=int, default=20, help="default: %(default)s")
    parser.add_argument("--out", help="a folder for the run, to go on from after a stop")
    arguments = parser.parse_args()

    source = arguments.data or {f"station {number}": made_up_station(number) for number in range(4)}
    # An hour with no reading of the dust is left out, and so is each window that would span it.
    stations = fl.from_table(source, "PM2.5", features=READINGS, time=TIME, dates=[TIME], labels={"": None})
    train, test = stations.windows(HOURS, AHEAD, past_labels=True).split_examples(0.2, order="time")

    def network():
        rows = keras.Input(train.peek(train.client_ids[0])["x"].shape[1:])
        hidden = keras.layers.Dense(64, "relu")(keras.layers.Flatten()(rows))
        return keras.Model(rows, keras.layers.Dense(AHEAD)(hidden))

    model = fl.Model(
        network,
        "mse",
        ["mae", "rmse", "r2"],
        preprocess=fl.Standardize.fit(train),
        target_scale=fl.Standardize.fit(train, "y", axis=None),
    )
    sim = fl.Simulation(model, train, fl.algorithms.fedavg(fl.optim.SGD(0.01, 0.9)), batch_size=64, steps=200)
    scores = sim.evaluate(sim.run(arguments.rounds, out=arguments.out).state, test)
    errors = np.concatenate([rows["y"] - rows["x"][:, -1, -1:] for rows in test.values()])
    print(f"On the latest {scores['examples']:,} windows: r2 {scores['r2']:.3f}, MAE {scores['mae']:.1f}")
    print(
        f"RMSE {scores['rmse']:.1f} against {np.sqrt(np.mean(errors**2)):.1f} for repeating the last reading"
    )


if __name__ == "__main__":
    try:
        main()
    except fl.FedloomError as error:
        sys.exit(str(error))
