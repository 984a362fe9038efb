"""The built-in transforms, and the wrappers that make a transform of other code."""
