"""What the engines for Keras share, whichever back end it runs on."""
