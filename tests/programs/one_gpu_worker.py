"""vLLM's GPU worker for its multiprocessing executor, with every rank on the first GPU."""

from vllm.v1.worker import gpu_worker

from moepad.harness.engine import share_one_gpu


class Worker(gpu_worker.Worker):
    def init_device(self):
        share_one_gpu(self.rank)
        self.local_rank = 0
        super().init_device()
