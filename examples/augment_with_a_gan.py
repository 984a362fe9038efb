"""Change each writer's images, add the labels that it lacks from a Keras generator, and measure the gain.

python examples/augment_with_a_gan.py               # on writers cut from the shipped images
python examples/augment_with_a_gan.py --source ~/.tff/emnist_all.sqlite.lzma
python examples/augment_with_a_gan.py --source ... --generator mine.keras --output-range 1 -1
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import fedloom as fl

import keras  # isort: skip  (after fedloom, which chooses its back end)


def flatten(examples):
    """A client is a dict of NumPy arrays: change it as you like, and hand it back."""
    pixels, labels = (
        examples[name] for name in (("pixels", "label") if "pixels" in examples else ("x", "y"))
    )
    pixels = pixels / 255 if pixels.dtype == np.uint8 else pixels
    return {"x": pixels.reshape(-1, 784).astype(np.float32), "y": labels}


def vary_contrast(batch, context):
    """Plain NumPy on real values, drawn afresh each time an image is trained on."""
    exponents = context.rng.uniform(0.8, 1.25, (len(batch["x"]), 1)).astype(np.float32)
    return batch | {"x": batch["x"] ** exponents}


def read_writers(args):
    if args.source is None:
        train, test = fl.datasets.fashion_mnist_sample()
        return fl.from_arrays(train, fl.partition.Dirichlet(100, alpha=0.1, equal_sizes=True)), flatten(test)
    return fl.load(args.source, args.train_split), fl.load(args.source, args.test_split).map(flatten).pooled()


def accuracy(writers, test, augment, args):
    classes = int(test["y"].max()) + 1
    model = fl.Model(
        lambda: keras.Sequential([keras.Input((784,)), keras.layers.Dense(classes)]),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    algorithm = fl.algorithms.fedavg(fl.optim.SGD(0.02), fl.optim.SGD(1.0))
    simulation = fl.Simulation(
        model, writers, algorithm, clients_per_round=args.clients_per_round, batch_size=20, augment=augment
    )
    return simulation.evaluate(simulation.run(args.rounds).state, test)["accuracy"]


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--source", type=Path, help="28x28 images by writer, in anything that fedloom.load opens"
    )
    parser.add_argument("--train-split", default="digits_only_train")
    parser.add_argument("--test-split", default="digits_only_test")
    parser.add_argument(
        "--generator", type=Path, help="a Keras model of noise and labels (default: train one)"
    )
    parser.add_argument(
        "--output-range",
        type=float,
        nargs=2,
        help="the generator's, such as -1 1; reversed, it swaps black and white",
    )
    parser.add_argument("--gan-steps", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=50, help="default: %(default)s")
    parser.add_argument("--clients-per-round", type=int, default=5, help="drawn at random; 1 is fine")
    return parser.parse_args()


def main():
    args = arguments()
    writers, test = read_writers(args)
    writers = writers.map(flatten)

    # The generator is made once, and called in every round.
    if args.generator:
        generator = keras.saving.load_model(args.generator, compile=False)
    else:
        # A fifth of the writers stand in for public data, and take no other part.
        public, writers = writers.split_clients([0.2, 0.8], seed=0)
        generator = fl.generative.ConditionalGAN.train(public.pooled(), steps=args.gan_steps).to_keras()
    before = generator.get_weights()
    missing = fl.augment.Generate(generator, labels="missing", count=0.5, output_range=args.output_range)

    preview = fl.augment.apply(writers, [missing]).sample(min(50, len(writers)))
    lacking = sum(rows["synthetic"].any() for rows in preview.values())
    print(f"{lacking} of {len(preview)} sampled writers lack a label, and get generated images.")
    plain, augmented = (accuracy(writers, test, steps, args) for steps in ([], [missing, vary_contrast]))
    print(f"Held-out accuracy, plain:     {plain:.1%}")
    print(
        f"Held-out accuracy, augmented: {augmented:.1%} ({100 * (augmented - plain):+.1f} points, one seed)"
    )
    print(f"The generator is unchanged: {all(map(np.array_equal, before, generator.get_weights()))}")


if __name__ == "__main__":
    try:
        main()
    except fl.FedloomError as error:
        sys.exit(str(error))
