"""A PaddlePaddle inference model: a `.json` or `.pdmodel` program, with its `.pdiparams`."""
