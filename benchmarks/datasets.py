"""The public files that the workloads are drawn from. SOURCES.md credits their makers."""

import gzip
import hashlib
import http.client
import urllib.request
import zlib
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from jetfarm.errors import JetfarmError

CACHE = platformdirs.user_cache_path("jetfarm")
LOCAL_COPIES = Path(__file__).resolve().parents[2] / "shared" / "data"
GITHUB = "https://raw.githubusercontent.com"


@dataclass(frozen=True)
class Dataset:
    path: str  # under LOCAL_COPIES, and under the cache
    sha256: str  # of the unpacked file
    urls: tuple[str, ...]

    def text(self, local: Path = LOCAL_COPIES, cache: Path = CACHE / "data") -> str:
        """The file, from the first place that holds exactly the expected bytes."""
        for folder in (local, cache):
            if (folder / self.path).is_file() and self._matches(content := (folder / self.path).read_bytes()):
                return content.decode()
        content = self._download()
        (cache / self.path).parent.mkdir(parents=True, exist_ok=True)
        (cache / self.path).write_bytes(content)
        return content.decode()

    def _matches(self, content: bytes) -> bool:
        return hashlib.sha256(content).hexdigest() == self.sha256

    def _download(self) -> bytes:
        faults = []
        for url in self.urls:
            try:
                with urllib.request.urlopen(url, timeout=60) as response:
                    content: bytes = gzip.decompress(response.read()) if url.endswith(".gz") else response.read()
            except (OSError, EOFError, zlib.error, http.client.HTTPException) as error:
                faults.append(f"{url}: {error}")
                continue
            if self._matches(content):
                return content
            faults.append(f"{url}: its SHA-256 is not {self.sha256}")
        raise JetfarmError("\n".join([f"Cannot get {self.path}. Put a copy under {LOCAL_COPIES}.", *faults]))


GSM8K = Dataset(
    "gsm8k/test.jsonl",
    "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14",
    (f"{GITHUB}/openai/grade-school-math/3101c7d/grade_school_math/data/test.jsonl",),
)
BANKING_MESSAGES = Dataset(
    "banking77/test.csv",
    "d12d6e3bc4c3103966ae786dc435913c0c563dfa328f5a3646d0e62cfeeb474d",
    (f"{GITHUB}/PolyAI-LDN/task-specific-datasets/57ec275/banking_data/test.csv",),
)
BANKING_LABELS = Dataset(
    "banking77/categories.json",
    "53261da888122daf2d120d925458631d9619e15d82e56052e7a42e535ce32b63",
    (f"{GITHUB}/PolyAI-LDN/task-specific-datasets/57ec275/banking_data/categories.json",),
)
TRUTHFULQA = Dataset(
    "truthfulqa/mc_task.json",
    "c90d853454fd48c676accb33e16923ac438dbb6fb37ecc7c6a70e33c9e556e87",
    # The pinned commit is in a copy of the authors' repository. Their own serves while its bytes are the same.
    (f"{GITHUB}/koppula/TruthfulQA/f6be04e/data/mc_task.json", f"{GITHUB}/sylinrl/TruthfulQA/main/data/mc_task.json"),
)
HUMANEVAL = Dataset(
    "humaneval/HumanEval.jsonl",
    "1d49078ba3e2b196b9344535bef34a43021f038fad9561d6ee7c53450609a6a2",
    (f"{GITHUB}/openai/human-eval/6d43fb9/data/HumanEval.jsonl.gz",),
)
MT_BENCH = Dataset(
    "mt_bench/question.jsonl",
    "119565adbab82227089cefdb44c8d7e2cf04dc0a0ec233634c82e7d4e2a944f7",
    (f"{GITHUB}/lm-sys/FastChat/0e6d3e4/fastchat/llm_judge/data/mt_bench/question.jsonl",),
)
AZURE = Dataset(
    "azure_llm_2023/AzureLLMInferenceTrace_conv.csv",
    "2f1e5b666d4e3055fdbba98598ce2ec307767b9064e03e2fa46676dbcc7d0bf8",
    (f"{GITHUB}/Azure/AzurePublicDataset/b469a11/data/AzureLLMInferenceTrace_conv.csv",),
)
MOONCAKE = Dataset(
    "mooncake/conversation_trace.jsonl",
    "b8cbb061a85206d729d91cdc2981f43c9e0d99209dce588d3af5f7934408b9df",
    (f"{GITHUB}/kvcache-ai/Mooncake/3b5a594/FAST25-release/traces/conversation_trace.jsonl",),
)
