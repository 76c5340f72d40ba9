"""The comparisons of Wang et al. (2018). Run `python -m workflows.paper_experiments --help`."""
