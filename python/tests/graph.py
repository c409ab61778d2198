"""A call as a CUDA graph."""

import torch


class Graph:
    def __init__(self, call, x, warm_ups=3):
        self.x, self.graph, stream = x.clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(warm_ups):
                call(self.x)
        with torch.cuda.graph(self.graph, stream=stream):
            self.y = call(self.x)

    def __call__(self, x):
        self.x.copy_(x)
        self.graph.replay()
        return self.y.clone()
