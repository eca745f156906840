"""Small logs in other tuners' formats, for a 32x16 by 16x64 product."""

import json


def ansor_line(
    threads=8,
    costs=(0.002,),
    error=0,
    timestamp=1,
    key=("matmul_layer", 32, 16, 64),
    version="v0.6",
):
    steps = [
        ["CHW", 2, "local"],
        ["SP", 2, 0, 32, [1, 4, 2, 1], 1],
        ["SP", 2, 5, 64, [2, threads, 1, 2], 1],
        ["SP", 2, 10, 16, [2, 4], 1],
        ["RE", 2, [0, 5, 1, 6]],
        ["FSP", 3, 0, 1, 3],
        ["CHR", 1, "shared", [2]],
        ["AN", 4, 2, 6],
        ["SP", 2, 0, 99, [4], 1],
        ["AN", 2, 1, 2],
        ["PR", 3, 0, "auto_unroll_max_step$64"],
    ]
    task = [json.dumps(key), "cuda -keys=cuda,gpu", [-1, 16, 64], "", 0, []]
    return json.dumps({"i": [task, [[], steps]], "r": [costs, error, 1.5, timestamp], "v": version})


def metaschedule_line(workload=0, costs=(0.002,), rows=32):
    def tile(loop, levels, first):
        factors = [f"v{first + i}" for i in range(levels)]
        return [
            ["SamplePerfectTile", [loop], [levels, 64], factors],
            ["Split", [loop, *factors], [1], [f"l{first + 5 + i}" for i in range(levels)]],
        ]

    instructions = [
        ["GetBlock", [], ["matmul", "main"], ["b0"]],
        ["GetBlock", [], ["root", "main"], ["b1"]],
        ["GetLoops", ["b0"], [], ["l2", "l3", "l4"]],
        *tile("l2", 5, 10),
        *tile("l3", 5, 20),
        *tile("l4", 3, 30),
        ["SampleCategorical", [], [[0, 16, 64], [0.3, 0.3, 0.4]], ["v40"]],
        ["Annotate", ["b1", "v40"], ["meta_schedule.unroll_explicit"], []],
        ["EnterPostproc", [], [], []],
        ["Split", ["l41", "None", 32, 4], [1], ["l42", "l43", "l44"]],
        ["Vectorize", ["l44"], [], []],
        ["Bind", ["l43"], ["threadIdx.x"], []],
    ]
    decisions = [[3, [4, 1, 4, 2, 1]], [5, [2, 2, 8, 1, 2]], [7, [2, 2, 4]], [9, 2]]
    tensors = [["TENSOR", "float32", shape] for shape in ([rows, 16], [16, 64], [rows, 64])]
    return json.dumps([workload, [[instructions, decisions], costs, {"kind": "cuda"}, tensors]])


WORKLOAD_LINE = json.dumps(["6102846466656817406", "WPcAAAAAAAB7CiAgInJvb3Qi"])
