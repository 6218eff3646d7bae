import pytest
from check_dependencies import faults

PACKAGE = "client/python/attnd"


@pytest.mark.parametrize(
    "path, source",
    [
        ("kernels/cuda/attention/ops/attend.cuh", '#include "attnd/kernels/abi/ring.h"'),
        ("kernels/cuda/ptx/copy.cuh", '#include "attnd/kernels/cuda/resident/launch.h"'),
        ("runtime/plan/planner.cc", '#include "attnd/runtime/cache/sequence_table.h"'),
        ("runtime/plan/planner.cc", "#include <mutex>"),
        ("runtime/plan/planner.cc", "#include <cuda_runtime.h>"),
        ("runtime/queue/job.cc", '#include "attnd/runtime/engine.h"'),
        ("server/admission/cost.cc", '#include "attnd/server/rpc/call.h"'),
        ("client/copy.cc", '#include "attnd/runtime/step.h"'),
        ("runtime/engine.cc", '#include "attnd/tests/reference/random.h"'),
        (f"{PACKAGE}/_cache.py", "from attnd._cluster.group import Group"),
        (f"{PACKAGE}/_cache.py", "from attnd import transformers"),
        (f"{PACKAGE}/_cluster/shard.py", "def late():\n    import attnd"),
    ],
)
def test_a_dependency_that_points_the_wrong_way_is_named(path, source):
    (fault,) = faults(path, source)
    assert fault.startswith(f"{path}: ") and "may not use" in fault


@pytest.mark.parametrize(
    "path, source",
    [
        ("kernels/cuda/resident/poller.cuh", '#include "attnd/kernels/abi/ring.h"'),
        ("runtime/plan/planner.cc", '#include <vector>\n#include "attnd/kernels/abi/plan.h"'),
        ("tests/unit/ring_test.cc", '#include "attnd/server/rpc/call.h"'),
        (f"{PACKAGE}/_connect.py", "import numpy\nfrom attnd import _native\nfrom attnd._cluster import Cluster"),
    ],
)
def test_one_that_points_the_right_way_passes(path, source):
    assert not list(faults(path, source))
