def falling(round):
    """Small at the end, so that the last round depends less on which few clients it draws."""
    return 0.05 * 0.94**round
