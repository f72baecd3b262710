"""Time and peak memory through every interface, beside the programs that do the same job."""
