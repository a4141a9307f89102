"""A real Ollama server on loopback with a SmolLM2 model, installed on first use."""

import os
import shutil
import subprocess
import urllib.request
from contextlib import contextmanager

lazy from huggingface_hub import snapshot_download

from support.polling import wait_until
from support.programs import INSTALL_DIRECTORY, find_free_port, install_conda_program

MODEL = "smol"

# The model's own template does not support tools. This one is ChatML with tagged tool calls.
TEMPLATE = """<|im_start|>system
{{ if .System }}{{ .System }}{{ else }}You are a helpful assistant.{{ end }}
{{- if .Tools }}
You can call these tools:
{{- range .Tools }}
{{ .Function.Name }}: {{ .Function.Description }}
{{- end }}
{{- end }}<|im_end|>
{{ range .Messages }}
{{- if eq .Role "user" }}<|im_start|>user
{{ .Content }}<|im_end|>
{{ else if eq .Role "tool" }}<|im_start|>user
<tool_response>{{ .Content }}</tool_response><|im_end|>
{{ else if eq .Role "assistant" }}<|im_start|>assistant
{{ if .ToolCalls }}<tool_call>
{{- range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
{{- end }}</tool_call>{{ else }}{{ .Content }}{{ end }}<|im_end|>
{{ end }}
{{- end }}<|im_start|>assistant
"""
# Greedy decoding on one thread, so that the same prompt always gets the same answer.
PARAMETERS = {"num_ctx": 1024, "temperature": 0, "seed": 1, "num_thread": 1, "stop": "<|im_end|>"}

# The 1.7B model calls tools without examples if the template has the format that it was trained on.
LARGE_MODEL_TEMPLATE = """<|im_start|>system
{{ if .System }}{{ .System }}
{{ end }}{{ if .Tools }}You are an expert in composing functions. Make a function call for each \
request. You have access to the following tools:
<tools>[{{ range $i, $tool := .Tools }}{{ if $i }}, {{ end }}{{ json $tool }}{{ end }}]</tools>
The output MUST have this format, and NO other text:
<tool_call>[{"name": "func_name", "arguments": {"argument1": "value1"}}]</tool_call>
{{- else }}You are a helpful assistant.{{ end }}<|im_end|>
{{ range .Messages }}
{{- if eq .Role "user" }}<|im_start|>user
{{ .Content }}<|im_end|>
{{ else if eq .Role "tool" }}<|im_start|>user
The function ran and returned: {{ .Content }}
Now tell me in one short sentence what happened.<|im_end|>
{{ else if eq .Role "assistant" }}<|im_start|>assistant
{{ if .ToolCalls }}<tool_call>[
{{- range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
{{- end }}]</tool_call>{{ else }}{{ .Content }}{{ end }}<|im_end|>
{{ end }}
{{- end }}<|im_start|>assistant
"""
_QUANTIZED_MODEL = "smollm2-q8"


def _download_weights(size):
    """Download the weights of the model with `size` parameters, and return their directory."""
    # `huggingface_hub` reads this at its lazy import, and it overrides `etag_timeout=`. A huge
    # value overflows the socket timeout.
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"
    return snapshot_download(
        f"HuggingFaceTB/SmolLM2-{size}-Instruct",
        local_dir=INSTALL_DIRECTORY / f"smollm2-{size.lower()}",
        allow_patterns=["config.json", "model.safetensors", "tokenizer*.json", "special*.json"],
    )


def _create_model(run_ollama, modelfile, is_large):
    """Create `MODEL` through `modelfile`. The large model is quantized only on first use."""

    def create_from_lines(name, lines, *options):
        modelfile.write_text("\n".join(lines))
        result = run_ollama("create", name, "-f", modelfile, *options)
        assert result.returncode == 0, result.stderr

    if not is_large:
        source, template, parameters = _download_weights("135M"), TEMPLATE, PARAMETERS
    else:
        source, template = _QUANTIZED_MODEL, LARGE_MODEL_TEMPLATE
        parameters = PARAMETERS | {"num_predict": 50}
        if run_ollama("show", source).returncode:
            create_from_lines(source, [f"FROM {_download_weights('1.7B')}"], "-q", "q8_0")
    settings = [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    create_from_lines(MODEL, [f"FROM {source}", f'TEMPLATE """{template}"""', *settings])


def _wait_for_server(base_url, process, log_path):
    """Block until the Ollama `process` responds at `base_url`."""
    proxyless_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_responding():
        assert process.poll() is None, f"Ollama exited at start-up:\n{log_path.read_text()}"
        try:
            with proxyless_opener.open(f"{base_url}/api/version", timeout=5):
                return True
        except OSError:
            return False

    wait_until(is_responding, timeout=120)


@contextmanager
def run_ollama_server(directory, *, is_large=False):
    """Run Ollama with its files in `directory`, create `MODEL`, and yield the server's URL.

    The model has 135M parameters or, with `is_large`, 1.7B.
    """
    program = install_conda_program("ollama", "ollama=0.24.0=cpu*")
    host = f"127.0.0.1:{find_free_port()}"
    log_path = directory / "ollama.log"
    env = {name: value for name, value in os.environ.items() if not name.startswith("OLLAMA_")}
    env |= {"OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1", "HOME": str(directory)}
    if is_large:
        env["OLLAMA_MODELS"] = str(INSTALL_DIRECTORY / "ollama-models")

    def run_ollama(*args):
        return subprocess.run([program, *args], env=env, capture_output=True, text=True)

    with log_path.open("w") as output:
        process = subprocess.Popen([program, "serve"], env=env, stdout=output, stderr=output)
    try:
        _wait_for_server(f"http://{host}", process, log_path)
        _create_model(run_ollama, directory / "Modelfile", is_large)
        yield f"http://{host}"
    finally:
        process.terminate()  # This also stops its model runner.
        process.wait(60)
        shutil.rmtree(directory / ".ollama", ignore_errors=True)
