"""A replica's slow periods, set against its normal ones."""
