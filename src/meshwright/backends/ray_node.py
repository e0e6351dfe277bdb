"""`ray`, for a node of the cluster that starts agents. Its arguments are Ray's own."""

import os

if __name__ == "__main__":
    # Ray insists on HIP's mask. Alone, it names the same devices as ROCm's did.
    if "ROCR_VISIBLE_DEVICES" in os.environ:
        os.environ["HIP_VISIBLE_DEVICES"] = os.environ.pop("ROCR_VISIBLE_DEVICES")

    from ray.scripts.scripts import main

    main()
