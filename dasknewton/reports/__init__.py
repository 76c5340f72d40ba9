"""Test metrics, figures, the leak check and the HTML report of a fit."""
