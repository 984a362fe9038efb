"""The experiment file, whose tables are calls of fedloom's public constructors."""

from fedloom.experiments.file.loading import default_folder, load_experiment, load_recorded, load_study

__all__ = ["default_folder", "load_experiment", "load_recorded", "load_study"]
