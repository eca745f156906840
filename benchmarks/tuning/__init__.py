"""How much sooner crosstune tunes, and what each of its parts adds."""
