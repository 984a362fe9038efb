"""A package, since Opacus installs one of this name that would otherwise be found first."""
