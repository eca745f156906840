"""Moving a cost model to a new device."""
