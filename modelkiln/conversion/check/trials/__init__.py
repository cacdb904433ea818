"""Choose the inputs that a model is checked on, and record what the original makes of them."""
