"""`make test-transformers` installs other versions of transformers, each in a directory, and runs these."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.commands import run
from tests.support.models import load, relative_error
from tests.support.small import VARIANTS

VERSIONS = [Path(folder).resolve() for folder in os.environ.get("PRETRAIN_TEST_TRANSFORMERS", "").split()]
pytestmark = [
    pytest.mark.skipif(not VERSIONS, reason="`make test-transformers` runs these"),
    pytest.mark.parametrize("version", VERSIONS, ids=lambda folder: folder.name),
]
TEXT = "The state  of the\n Union</s>"
PROGRAM = """
import json, sys
sys.modules["pretrain"] = None
import torch, transformers
text, cases = json.loads(sys.argv[1])
for folder, loading, generating in cases:
    inputs = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)(text, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **loading)
    result = model.generate(**inputs, **generating, output_logits=True, return_dict_in_generate=True)
    logits = torch.stack(result.logits).tolist()
    model.gradient_checkpointing_enable()
    model.train()(**inputs, labels=inputs.input_ids).loss.backward()
    print(json.dumps([transformers.__version__, inputs.input_ids.tolist(), logits]))
"""


def test_exports_give_the_same_ids_and_logits(exports, tmp_path, version):
    ma, llama, greedy = str(exports()), str(exports("model.attention=standard")), {"max_new_tokens": 6}
    static, scaled = greedy | {"cache_implementation": "static"}, {"rope_type": "linear", "factor": 2.0}
    cases = [(llama, {}, greedy)]
    cases += [(ma, {}, greedy), (ma, {}, static), (ma, {"recall": True}, static)]
    cases += [(ma, {"rope_parameters": scaled}, greedy | {"num_beams": 2})]
    cases += [(str(exports("model.window=3", table_bits=4)), {"recall": True, "tables": "mapped"}, greedy)]
    cases += [(str(exports(*VARIANTS["every_table"])), {}, options) for options in (greedy, static)]
    env = {"PYTHONPATH": str(version), "HF_MODULES_CACHE": str(tmp_path)}
    lines = run([sys.executable, "-c", PROGRAM, json.dumps([TEXT, cases])], env=env, cwd=tmp_path).ok().out.splitlines()
    for (folder, loading, generating), (used, ids, logits) in zip(cases, map(json.loads, lines), strict=True):
        inputs = AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt")
        assert used.startswith(version.name)
        assert ids == inputs.input_ids.tolist()
        model = load(folder, **loading)
        wanted = model.generate(**inputs, **generating, output_logits=True, return_dict_in_generate=True).logits
        assert relative_error(torch.tensor(logits), torch.stack(wanted)) < 1e-5
