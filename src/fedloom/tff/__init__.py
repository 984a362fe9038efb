"""TensorFlow Federated's spelling of fedloom: `import fedloom.tff as tff`."""

from fedloom.backend import prefer_tensorflow
from fedloom.extras import require

# TFF programs call tf.* in their layers. This has to come before anything that loads Keras.
prefer_tensorflow()
require("tensorflow", "tensorflow")

from fedloom.tff import learning, simulation  # noqa: E402
from fedloom.tff.missing import explain_missing  # noqa: E402

__all__ = ["learning", "simulation"]
__getattr__ = explain_missing(__name__)
