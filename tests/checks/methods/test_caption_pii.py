"""The rule `caption_pii`, and the masking of what it finds."""

import time

import pytest

from scanner.checks.methods.caption_pii import mask_pii
from tests.checks.test_runner import compute_reasons

# The brackets « and » enclose what must be masked.
PII_CAPTIONS = [
    "Photo by Jane, «jane.doe+prints@example.co.uk».",
    "BOOKINGS: «INFO@EXAMPLE.COM»",
    "«josé@example.photography» for prints",
    "联系«12345678@163.com»购买",
    "write to «jane [at] example [dot] org»",
    "Sofa for sale «+44 20 7946 0958» or «+1 (202) 555-0143»",
    "«+49 (0)30 901820»",
    "«+919876543210»",
    "Salon «+33 1 99 00 12 34»",
    "«+7 (495) 123-45-67»",
    "«0044 20 7946 0958»",
    "Plumber «(202) 555-0143»",
    "Open house «202-555-0143», «202.555.0144»",
    "«1-800-555-0199» toll free",
    "Taxi «020 7946 0958»",
    "Puppies «07700 900123»",
    "Maison à vendre «06 39 98 12 34»",
    "予約は«03-1234-5678»まで",
    "Квартира «8 (495) 123-45-67»",
    "Tel.: «030/901820»",
    "Call us at «555-0143»",
    "Call «2025550143» today",
    "WhatsApp «081234567890»",
    "Phone: «612 345 678»",
    "电话«13812345678»",
]
OTHER_CAPTIONS = [
    "Woman talking on the phone 1234567890",
    "Contact us 123456789 stock vector",
    "Mobile phone 1080 1920 2340",
    "Disney+ 2019-11-12 1234",
    "Mobile phone - Stock Photo 2025550143",
    "stock-photo-call-center-202-555-0143",
    "ISBN 978-0-306-40615-7, 0-306-40615-2",
    "Conference call 2019-05-12 10:30",
    "Taken 05.12.2019 1230, phone: 2019-2020",
    "Victor Hugo (1802-1885), 1914-1918 1939-1945",
    "$1,299,000 or 1 299 000 000 €",
    "+20 000 000 000 views",
    "1920x1080, 600 x 400 x 1200 mm, 300-450-1200mm",
    "Part no. 310-456-7890, brake pads 04465-33450",
    "+48.858370, +2.294481",
    "+40.712776 -74.005974",
    "192.168.100.1000",
    "Nature 12 (2019) 1234-1245",
    "Lottery numbers 04 15 23 31 42 47",
    "2019-05-12T10:30:00+0100 2019",
    "Photo by @jane.doe and @joe@example.social",
    "logo@2x.png, icon@1.5x.ai, banner@large.webp",
    "me@home.So cozy",
    "flickr.com/photos/12345678@N00/2025550143",
]


@pytest.mark.parametrize("template", PII_CAPTIONS + OTHER_CAPTIONS)
def test_only_pii_is_flagged_and_masked(template):
    parts = template.replace("»", "«").split("«")
    caption = "".join(parts)
    assert mask_pii(caption) == "***".join(parts[::2])
    reasons, null_reasons = compute_reasons(
        [{"status": "ok", "caption": text} for text in (caption, None)]
    )
    assert ("caption_pii" in reasons) == (len(parts) > 1)
    assert "caption_pii" not in null_reasons


def test_overlapping_matches_are_masked_once():
    assert mask_pii("fax 202-555-0143@example.com now") == "fax *** now"


@pytest.mark.parametrize("unit", ["a", "a@", "a.", "a@a.", "1", "1 ", "+9", "(1", "tel ", "0-"])
def test_hostile_caption_takes_linear_time(unit):
    start_time = time.process_time()
    mask_pii(unit * (50_000 // len(unit)))
    assert time.process_time() - start_time < 2
