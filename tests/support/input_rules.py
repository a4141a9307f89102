"""The schemas and media that providers refuse, with the wording of their errors.

The sources are Anthropic's vision, PDF and tool guides, the docstrings of google-genai, and errors
quoted in public bug reports. None was confirmed with a live call.
"""

import base64
import json
import re
from io import BytesIO

lazy from PIL import Image
lazy from pypdf import PdfReader

_IMAGE_FORMATS = {"anthropic": "PNG JPEG GIF WEBP", "gemini": "PNG JPEG WEBP"}
_MAX_REQUEST_BYTES = {"anthropic": 32_000_000, "gemini": 20_000_000}
_NAME_PATTERNS = {"anthropic": r"[a-zA-Z0-9_.-]{1,64}", "gemini": r"[a-zA-Z_][a-zA-Z0-9_]{0,63}"}


def iterate_objects(value):
    """Yield each JSON object in `value`, parents first."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from iterate_objects(item)


def list_tool_schemas(body):
    """Return the schema of each function tool in the request `body`, by the tool's name."""
    return {
        item["name"]: item[key]
        for tool in body.get("tools", ())
        for item in tool.get("functionDeclarations") or [tool.get("function", tool)]
        for key in item.keys() & {"parameters", "input_schema", "parametersJsonSchema"}
    }


def list_files(body):
    """Return the media type and the bytes of each file in the request `body`."""
    files = []
    for item in iterate_objects(body):
        if media_type := item.get("media_type") or item.get("mimeType"):
            files.append((media_type, item["data"]))
        for url in (item.get(key) for key in ("url", "image_url", "file_data")):
            if isinstance(url, str) and url.startswith("data:"):
                files.append(url.removeprefix("data:").split(";base64,"))
    return [(media_type, base64.b64decode(data, validate=True)) for media_type, data in files]


def check_inputs(vendor, model, body):
    """Yield the messages with which the API of `vendor` refuses the tools or files of `body`.

    `vendor` is `"anthropic"`, `"gemini"` or `"openai"`.
    """
    if len(json.dumps(body)) > (max_bytes := _MAX_REQUEST_BYTES.get(vendor, 50_000_000)):
        yield f"Request payload size exceeds the limit: {max_bytes} bytes."
    schemas = list_tool_schemas(body)
    if vendor == "openai" and "messages" in body and len(schemas) > 128:
        yield "Invalid 'tools': array too long. Expected an array with maximum length 128."
    for index, (name, schema) in enumerate(schemas.items()):
        for problem in _iterate_schema_problems(vendor, schema):
            yield {
                "anthropic": f"tools.{index}.custom.input_schema: {problem}",
                "gemini": f"tools[0].function_declarations[{index}]: {problem}",
                "openai": f"Invalid schema for function '{name}': {problem}",
            }[vendor]
    yield from _iterate_file_problems(vendor, list_files(body))


def _iterate_schema_problems(vendor, root):
    if root.get("type") != "object" or root.keys() & {"oneOf", "anyOf", "allOf", "enum", "not"}:
        yield "schema must have type 'object' and not have 'oneOf'/'anyOf' at the top level."
    for node in iterate_objects(root):
        if "array" in node.get("type", ()) and "items" not in node and vendor != "anthropic":
            yield "array schema missing items."
        if (pattern := _NAME_PATTERNS.get(vendor)) and not all(
            re.fullmatch(pattern, name) for name in node.get("properties", ())
        ):
            yield f"Property keys should match pattern '^{pattern}$'"
        if vendor == "gemini" and not set(node.get("required", ())) <= set(
            node.get("properties", ())
        ):
            yield "required: property is not defined"
        if isinstance(reference := node.get("$ref"), str):
            if reference.removeprefix("#/$defs/") not in root.get("$defs", ()):
                yield "reference to undefined schema"
            if vendor == "gemini" and node.keys() - {"$ref", "description", "default"}:
                yield "If a schema node has $ref set, then only description and default can be set."
    for name, definition in root.get("$defs", {}).items() if vendor == "gemini" else ():
        for key in definition.get("required", ()):
            if definition["properties"][key].get("$ref") == f"#/$defs/{name}":
                yield "ref loops are only supported if they include optional or nullable values."


def _iterate_file_problems(vendor, files):
    image_count = sum(media_type.startswith("image/") for media_type, _ in files)
    for media_type, content in files:
        if media_type == "application/pdf":
            try:
                page_count = len(PdfReader(BytesIO(content)).pages)
            except Exception:
                yield "pdf.source.base64.data: The PDF specified was not valid."
            if vendor == "anthropic" and page_count > 600:
                yield "A maximum of 600 PDF pages may be provided."
            continue
        try:
            image = Image.open(BytesIO(content))
            image.load()
        except Exception:
            yield "Could not process image"
        if image.format not in _IMAGE_FORMATS.get(vendor, "PNG JPEG GIF WEBP").split():
            yield "You uploaded an unsupported image."
        if vendor == "openai" and getattr(image, "is_animated", False):
            yield "You uploaded an unsupported image."
        if vendor == "anthropic":
            if media_type != image.get_format_mimetype():
                yield f"Image does not match the provided media type {media_type}"
            if len(content) * 4 / 3 > 5 * 2**20:
                yield "image exceeds 5 MB maximum"
            if max(image.size) > (2000 if image_count > 20 else 8000):
                yield "At least one of the image dimensions exceed max allowed size"
