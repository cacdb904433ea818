"""Read cuDNN's recurrent layers, which only a GPU runs: their weights, and what Keras writes around them."""

CUDNN_LAYERS = ("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3")
GATE_COUNTS = {b"lstm": 4, b"gru": 3, b"rnn_relu": 1, b"rnn_tanh": 1}
