"""Images and PDFs within each provider's limits, against servers that enforce them."""

import json
import random
from contextlib import ExitStack
from functools import cache
from io import BytesIO

import pytest
from PIL import ExifTags, Image
from pypdf import PdfReader, PdfWriter
from support.input_rules import list_files
from support.model_server import make_error_reply
from support.protocols import make_protocol_reply
from support.provider_stand_in import ProviderStandIn

from turnkeep import Agent, Media, ToolOutput, events, tool
from turnkeep.errors import ModelError, UsageError
from turnkeep.testing import ScriptedModel, call

MODELS = {"anthropic": "claude-sonnet-4-6", "gemini": "gemini-3.8-flash", "openai": "gpt-5.2"}


@pytest.fixture
def start_provider():
    """Return a function that starts a stand-in, whose `model` has the given `profile`."""
    with ExitStack() as stack:

        def start_server(prefix="anthropic", *replies, **profile):
            server = stack.enter_context(ProviderStandIn(prefix, *replies))
            server.model = server.make_model(MODELS[prefix], context_window=10**6, profile=profile)
            return server

        yield start_server


def encode_image(image, image_format="PNG", **options):
    buffer = BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def make_noise(side, seed=0):
    pixels = random.Random(seed).randbytes(side * side * 3)
    content = encode_image(Image.frombytes("RGB", (side, side), pixels))
    return Media.from_bytes(content, "image/png", f"noise{seed}")


@cache
def make_screenshot():
    return Media.from_bytes(encode_image(Image.new("L", (144, 8570))), "image/png", "page")


def make_pdf(page_count, password=None):
    writer = PdfWriter()
    for index in range(page_count):
        writer.add_blank_page(100 + index, 100)
    if password is not None:
        writer.encrypt(password, "owner")
    buffer = BytesIO()
    writer.write(buffer)
    return buffer.getvalue()


async def send_files(server, *files):
    """Run one turn on `files`, and return the files that `server` accepted and the notices."""
    async with Agent(server.model) as agent:
        stream = [event async for event in agent.conversation().stream(["Look.", *files])]
    assert stream[-1].result.output == "Done."
    assert stream[-1].result.messages[0].media == files
    notices = [event.message for event in stream if type(event) is events.Notice]
    return [content for _, content in list_files(server.requests[-1])], notices


@pytest.mark.parametrize("prefix", MODELS)
async def test_odd_images_draw_no_refusal(start_provider, prefix):
    red = Image.new("RGB", (30, 20), "red")
    animation = encode_image(red, "GIF", save_all=True, append_images=[Image.new("RGB", (30, 20))])
    files = [
        Media.from_bytes(animation, "image/gif"),
        Media.from_bytes(encode_image(red, "JPEG"), "image/png"),
        Media.from_bytes(encode_image(red, "JPEG"), "image/jpg"),
        Media.from_bytes(encode_image(red.convert("CMYK"), "JPEG"), "IMAGE/JPEG; q=1"),
        Media.from_bytes(encode_image(red), "application/octet-stream"),
        *(Media.from_bytes(encode_image(red, name), f"image/{name}") for name in ("bmp", "tiff")),
        Media("image/png", "data:image/png;base64," + Media.from_bytes(encode_image(red), "").data),
    ]
    server = start_provider(prefix)
    contents, notices = await send_files(server, *files)
    assert (server.refusals, notices, len(contents)) == ([], [], len(files))
    for content in contents:
        image = Image.open(BytesIO(content))
        assert image.size == (30, 20)
        assert image.convert("RGB").getpixel((5, 5)) == pytest.approx((255, 0, 0), abs=3)


async def test_image_within_the_limits_keeps_its_bytes(start_provider):
    content = encode_image(Image.new("P", (2000, 3)), compress_level=0)
    contents, _ = await send_files(start_provider(), Media.from_bytes(content, "image/png"))
    assert contents == [content]


async def test_exif_orientation_is_applied(start_provider):
    photo = Image.new("RGB", (40, 20), "black")
    photo.paste("white", (0, 0, 20, 20))
    exif = Image.Exif()
    exif[0x0112] = 6  # The left side is the top.
    media = Media.from_bytes(encode_image(photo, "JPEG", exif=exif), "image/jpeg")
    (content,), _ = await send_files(start_provider(max_image_side=20), media)
    image = Image.open(BytesIO(content)).convert("L")
    assert image.size == (10, 20)
    assert image.getpixel((5, 2)) > 200 > 50 > image.getpixel((5, 17))
    assert not Image.open(BytesIO(content)).getexif()


async def test_16_bit_image_keeps_its_contrast(start_provider):
    scan = Image.new("I;16", (2, 1))
    scan.putdata([1000, 4000])
    media = Media.from_bytes(encode_image(scan, "TIFF"), "image/tiff")
    (content,), _ = await send_files(start_provider(), media)
    assert list(Image.open(BytesIO(content)).convert("L").tobytes()) == pytest.approx(
        [64, 255], abs=1
    )


async def test_images_of_one_message_share_the_request_limit(start_provider):
    server = start_provider(max_request_bytes=400_000)
    contents, notices = await send_files(server, *(make_noise(200, seed) for seed in range(4)))
    assert (len(contents), notices) == (4, [])
    assert len(server.raw_requests[0]) < 400_000


@pytest.mark.parametrize(
    ("make_content", "media_type", "expected_reason"),
    [
        (lambda: encode_image(Image.effect_noise((64, 64), 50))[:-900], "image/png", "damaged"),
        (
            lambda: encode_image(Image.effect_noise((64, 64), 50), "JPEG")[:-900],
            "image/jpeg",
            "damaged",
        ),
        (lambda: b"P4 9000 9000 " + bytes(100), "image/png", "too many pixels"),
        (lambda: b"P4 90000 90000 " + bytes(100), "image/png", "too many pixels"),
        (lambda: b"<!DOCTYPE html><title>404</title>", "image/png", "HTML"),
        (bytes, "image/png", "empty"),
        (lambda: make_pdf(1, "secret"), "application/pdf", "password"),
    ],
)
async def test_unusable_file_is_replaced_by_a_note(
    start_provider, make_content, media_type, expected_reason
):
    server = start_provider()
    contents, (notice,) = await send_files(
        server, Media.from_bytes(make_content(), media_type, "f")
    )
    assert (contents, server.refusals) == ([], [])
    assert expected_reason in notice
    assert expected_reason in json.dumps(server.requests[0])


async def test_long_pdf_is_cut_to_its_first_pages(start_provider):
    server = start_provider(max_pdf_pages=3)
    (content,), (notice,) = await send_files(server, Media.from_bytes(make_pdf(5, ""), "image/png"))
    reader = PdfReader(BytesIO(content))
    assert [page.mediabox.width for page in reader.pages] == [100, 101, 102]
    assert not reader.is_encrypted
    assert "pages 1 to 3 of the 5" in notice


async def test_stored_conversation_that_a_screenshot_broke_resumes(start_provider, tmp_path):
    @tool(effect="read")
    def capture() -> ToolOutput:
        return ToolOutput("Captured.", [make_screenshot()])

    options = {"name": "a", "tools": [capture], "store": tmp_path / "store.db"}
    model = ScriptedModel(call("capture"), ModelError("HTTP 400: Refused.", "bad_request"))
    async with Agent(model, **options) as agent:
        assert (await agent.conversation("chat").run("Go.")).status == "failed"
    server = start_provider()
    async with Agent(server.model, **options) as agent:
        assert (await agent.conversation("chat").resume()).output == "Done."
    async with Agent(server.model, **options) as agent:
        await agent.conversation("chat").run("Again.")
    first_files, second_files = map(list_files, server.requests)
    assert first_files == second_files
    assert [Image.open(BytesIO(content)).width for _, content in first_files] == [144] * 5
    assert "in 5 overlapping sections" in json.dumps(server.requests[0])


@pytest.mark.parametrize("limit", [{"max_request_bytes": 100_000}, {"max_image_count": 16}])
async def test_old_images_leave_before_a_request_passes_the_limit(start_provider, limit):
    server = start_provider(**limit)
    async with Agent(server.model) as agent:
        chat = agent.conversation()
        break_indexes = set()
        for seed in range(40):
            await chat.run([f"Image {seed}.", make_noise(36, seed)])
        for index in range(40):
            break_indexes.add((await chat.sent(index)).break_at)
        assert (await chat.sent()).messages[-1].media == (make_noise(36, 39),)
    assert len(server.requests) == 40
    assert max(map(len, server.raw_requests)) <= 100_000
    assert max(len(list_files(body)) for body in server.requests) <= 16
    assert 2 <= len(break_indexes) <= 5


async def test_result_with_too_many_images_keeps_the_first(start_provider):
    @tool(effect="read")
    def capture() -> ToolOutput:
        return ToolOutput("Captured.", [make_noise(8, seed) for seed in range(5)])

    call_reply = make_protocol_reply("anthropic", calls=[("c1", "capture", "{}")])
    answer = make_protocol_reply("anthropic", ["Done."])
    model = start_provider("anthropic", call_reply, answer, max_image_count=3).model
    async with Agent(model, tools=[capture]) as agent:
        chat = agent.conversation()
        await chat.run("Go.")
        (result,) = (await chat.sent()).messages[-1].tool_results
    assert [media.name for media in result.media] == ["noise0", "noise1", "noise2"]
    assert "noise4 was left out" in result.content


async def test_only_the_refused_file_is_removed(start_provider):
    server = start_provider()
    files = [make_noise(20), Media.from_bytes(b"\x00\x01\x02", "image/png", "odd"), make_noise(21)]
    contents, (notice,) = await send_files(server, *files)
    assert (len(contents), server.refusals) == (2, ["claude-sonnet-4-6: Could not process image"])
    assert "odd was left out" in notice


async def test_unexplained_refusal_of_a_file_fails_only_its_own_turn(start_provider):
    def select_reply(body):
        answer = make_protocol_reply("gemini", ["Done."])
        return make_error_reply(400, "Invalid argument.") if list_files(body) else answer

    server = start_provider("gemini", select_reply)
    async with Agent(server.model) as agent:
        chat = agent.conversation()
        assert (await chat.run([make_noise(8)])).failure.kind == "bad_request"
        assert (await chat.run("Never mind.", supersede=True)).output == "Done."


async def test_tall_screenshot_is_sent_in_legible_sections(start_provider):
    page = Image.new("L", (300, 5000))
    page.paste(255, (0, 4990, 300, 5000))
    media = Media.from_bytes(encode_image(page), "image/png")
    server = start_provider()
    contents, notices = await send_files(server, media)
    sections = [Image.open(BytesIO(content)).convert("L") for content in contents]
    assert [section.width for section in sections] == [300] * 3
    assert sum(section.height for section in sections) >= 5000
    assert [section.getpixel((0, section.height - 1)) for section in sections] == [0, 0, 255]
    assert (server.refusals, notices) == ([], [])


async def test_screenshots_whose_sections_pass_the_image_count_are_scaled(start_provider):
    files = [make_screenshot()] * 2
    contents, notices = await send_files(start_provider(max_image_count=6), *files)
    assert [Image.open(BytesIO(content)).size for content in contents] == [(34, 2000)] * 2
    assert len(notices) == 2 and "34x2000" in notices[0]


async def test_pdf_with_more_pages_than_the_image_count_keeps_the_first(start_provider):
    media = Media.from_bytes(make_pdf(5), "application/pdf")
    (content,), _ = await send_files(start_provider("openai", max_image_count=3), media)
    assert len(PdfReader(BytesIO(content)).pages) == 3


@pytest.mark.parametrize(
    ("media_type", "encoding"),
    [("application/xml", "utf-8"), ("application/yaml", "utf-8-sig"), ("text/csv", "utf-16")],
)
async def test_text_file_is_sent_as_text(start_provider, media_type, encoding):
    server = start_provider()
    _, notices = await send_files(server, Media.from_bytes("Köln".encode(encoding), media_type))
    assert notices == [] and "]\\nKöln" in json.dumps(server.requests[0], ensure_ascii=False)


async def test_text_in_a_legacy_encoding_gets_a_notice_with_the_cause(start_provider):
    media = Media.from_bytes("Köln".encode("cp1252"), "text/csv")
    _, (notice,) = await send_files(start_provider(), media)
    assert "not UTF-8" in notice


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
async def test_gps_position_is_not_sent(start_provider, image_format):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSAreaInformation] = b"Elm Street"
    photos = [encode_image(Image.new("RGB", (40, 20)), image_format, exif=exif.tobytes())]
    photos += [encode_image(Image.new("RGB", (40, 20)), "JPEG", xmp=b"GPSLatitude='Elm Street'")]
    assert all(b"Elm Street" in photo for photo in photos)
    files = [Media.from_bytes(photo, f"image/{image_format}") for photo in photos]
    contents, _ = await send_files(start_provider(), *files)
    assert [b"Elm Street" in content for content in contents] == [False, False]


@pytest.mark.parametrize(
    ("name", "encoding"), [("run.log", "utf-16"), ("Dockerfile", "utf-8-sig"), ("a.rb", "utf-8")]
)
async def test_text_file_of_any_extension_is_sent(start_provider, tmp_path, name, encoding):
    (tmp_path / name).write_text("The first line.", encoding=encoding)
    await send_files(server := start_provider(), Media.from_file(tmp_path / name))
    assert "The first line." in json.dumps(server.requests[-1])


def test_binary_file_of_an_unknown_extension_is_rejected(tmp_path):
    (tmp_path / "core.dump7").write_bytes(b"\x7fELF\x02\x01\x00\x00")
    with pytest.raises(UsageError, match="Cannot infer the media type"):
        Media.from_file(tmp_path / "core.dump7")


async def test_text_in_a_data_url_is_sent(start_provider):
    media = Media("text/plain", "data:text/plain;base64,VGhlIG5vdGVzLg==")
    await send_files(server := start_provider(), media)
    assert "The notes." in json.dumps(server.requests[-1])


@pytest.mark.services
async def test_wide_jpeg_over_the_pixel_limit_is_decoded_at_a_lower_size(start_provider):
    media = Media.from_bytes(encode_image(Image.new("L", (18000, 4700)), "JPEG"), "image/jpeg")
    (content,), _ = await send_files(start_provider("gemini", max_image_side=8000), media)
    assert Image.open(BytesIO(content)).width == 8000
