"""The verbs for models with continuous variables, which are integrated out before the discrete ones are summed."""
