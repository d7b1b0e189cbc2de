"""A training job with a sleep for the GPU's step. It prints what the GPU saw, as JSON."""

import json
import os
import sys
import time

import torch

BATCH, EPOCHS = 64, 2


class Rows(torch.utils.data.Dataset):
    def __init__(self, path: str, column: str, count: int) -> None:
        self.path, self.column, self.count, self.table = path, column, count, None

    def __len__(self) -> int:
        return self.count

    def __getitems__(self, rows: list[int]) -> torch.Tensor:
        import lance  # only in the workers, since it is not safe to fork

        self.table = self.table or lance.dataset(self.path)
        values = self.table.take(rows, ["label", self.column])[self.column].combine_chunks()
        return torch.frombuffer(bytearray(values.buffers()[-1]), dtype=torch.uint8)


def main(path: str, column: str, count: str, rows_a_second: str) -> None:
    torch.set_num_threads(1)
    rows = Rows(os.environ.get("PREFETCHD_PATH", path), column, int(count))
    options = {"num_workers": 2, "persistent_workers": True, "collate_fn": lambda batch: batch}
    loader = torch.utils.data.DataLoader(rows, BATCH, shuffle=True, **options)
    step = BATCH / float(rows_a_second)
    first, ends, busy = None, [], []
    for _ in range(EPOCHS):
        stepped = 0
        for _ in loader:
            first = first or time.time()
            time.sleep(step)
            stepped += step
        busy.append(stepped / (time.time() - (ends[-1] if ends else first)))
        ends.append(time.time())
    print(json.dumps({"first": first, "ends": ends, "busy": busy}))


if __name__ == "__main__":
    main(*sys.argv[1:])
