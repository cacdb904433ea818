"""A TensorFlow graph as a data structure, with facts about its nodes and operators."""
