"""Ensembles: member types that compete on cross-validation folds, trained as stacked groups."""
