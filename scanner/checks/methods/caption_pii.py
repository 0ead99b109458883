"""A rule that finds email addresses and phone numbers in captions.

Most long numbers in captions are ids, so digits count as a phone number only in three cases:

international   "+", a country code, and a length that the country's numbering plan allows
labeled         after a word such as "tel" or "call us at"
national        grouped as only phone numbers are, and not after a word such as "part"

Every quantifier is bounded, so the time is linear in a caption's length.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow.compute as pc
import regex

from scanner.checks.base import Check, CheckInputs, Score
from scanner.checks.tensors import TensorDict

MASK = "***"
MIN_INTERNATIONAL_DIGITS = 9
# For Arrow's RE2. Few captions match it, and only those are searched in Python.
CANDIDATE_PATTERN = r"(?i)[^ ]@[^ ]|[(\[]at[)\]]|[0-9]([^0-9a-z,:]{0,3}[0-9]){6}"

EMAIL_PATTERN = regex.compile(
    r"""
    (?<![\p{Latin}0-9_.%+@-]) [\p{Latin}0-9_.%+-]{1,64}+ (@ | \ ?[(\[]at[)\]]\ ?)
    (?![0-9.]{1,4}x[.-])  # logo@2x.png
    ([\p{Latin}0-9-]{1,63}+ (\. | \ ?[(\[]dot[)\]]\ ?)){1,5}
    (?!(jpe?g|png|gif|webp|bmp|tiff?|avif|hei[cf]|svg|jfif|ico|psd|eps|pdf|mp[34]|mov|html?|js)\b)
    # A capitalized word after the dot starts a sentence, as in "me@home.So cozy".
    (com|org|net|edu|gov|(?-i:[A-Z]{2}|[a-z]{2,14})) (?![\p{Latin}0-9@])
    """,
    regex.IGNORECASE | regex.VERBOSE,
)
PHONE_PATTERN = regex.compile(
    r"""
    (?(DEFINE)
        (?<gap> [\ \xa0.\-\u2010-\u2013] )
        (?<digit> ((?&gap) | \ [-/]\ | / | \ ?\( | \)(?&gap)?)? [0-9] )
        (?<end> (x[0-9]{1,4})? (?![\p{Latin}0-9%] | [-_/.,:][0-9] | [-_]\p{Latin}) )
        (?<year> (19|20)[0-9]{2} )
        (?<date> ([0-3]?[0-9](?<dot>[-./])[0-3]?[0-9]\g<dot>|(?&year)[-/\u2013\ ]{1,3})
                 (?&year)\b | (?&year)[-./]?[01]?[0-9][-./]?[0-3]?[0-9]\b )
        (?<label> \b(t[eé]l|tlf|(ph|mob)[.:]|fax|whats\ ?app|viber|hotline|тел)\.?
                  | [☎☏📞📱]\ufe0f? | (^|[.,!]\ |please\ |\bor\ )call )
        # Captions also use these as nouns, as in "Woman on the phone 123456789".
        (?<noun> \b((tele|cell)?phone|mobile?|cell|call|text|contact|dial|handy
                 |t[eé]l[eé](ph|f)on[eou]?|appelez|llama|телефон|звоните) | 电话|電話|手机|전화 )
        (?<link> \ (number|no\.?|nr\.?|us|me|now|today|at|on|is|au|al) | 号码|番号|번호 )
    )
    (?=[+(0-9]) (?<![0-9]) (
        (?<![+=]|\p{Latin}(?<!(?&label)))
        (?<international> \+\ ?\(?[1-9] (?&digit){7,15} ) (?![0-9])
    |   (
            (?<=((?&label) (?&link){0,3} | (?&noun) (?&link){0,3} \ ?[:：]) [\ :：\#-]{0,3})
        |   (?<=(?&noun) (?&link){1,3} [\ \#]{0,2}) (?![1-9][0-9]{6,8}\b)  # not a stock photo id
        |   (?<=(?&noun)\ ?)
            (?=\(?0 | [2-9][0-9]{2}(-|\ [0-9]{3}\ )[0-9]{4} | (?<=\p{Han})1[0-9]{10})
        ) (?!(?&date)) \(?[0-9] (?&digit){6,14} (?&end)
    |   (?<![\p{Latin}_/\#=$€£+-] | [0-9][.,])
        (?<!\b(part|model|item|sku|mpn|oem|p/?n|ref|serial|isbn|id|code|order|lot|art|patent)
            \.?(\ (number|no|nr)\.?)?[\ :\#]{1,3})
        (
            ([18](?&gap)?)? \(([2-9][0-9]{2}|0[1-9][0-9]{0,3})\) (?&gap)?
                [0-9]{3,4} (?&gap)? [0-9]{2} -? [0-9]{1,2}
        |   (1[-.\ ])? [2-9][0-9]{2} (?<separator>[-.\u2010-\u2013])  # North America
                ([2-9][0-9]{2}|(?<=555.)[0-9]{3}) \g<separator> [0-9]{4}
        |   0[1-9] (?=.{10,11}(?![0-9])) [0-9]{0,2} (?<separator>[-\ ])  # UK, Japan, Korea
                [0-9]{3,4} \g<separator> [0-9]{4}
        |   (?<![0-9]\ ) 0[1-9] (?<separator>[.\ ]) ([0-9]{2}\g<separator>){3} [0-9]{2}  # France
                (?!\ [0-9]{2}\b)
        |   0[17][0-9]{3}\ [0-9]{6} | 04[0-9]{2}\ [0-9]{3}\ [0-9]{3}  # UK, Australia
        |   \([1-9]{2}\)\ 9[0-9]{4}-[0-9]{4}  # Brazil
        |   (?<international> 00[1-9][0-9]{0,2}\ [0-9] (?&digit){6,12} )
        ) (?&end)
    )
    """,
    regex.IGNORECASE | regex.VERBOSE,
)
# Coordinates, and amounts in thousands.
SIGNED_QUANTITY_PATTERN = regex.compile(r"\+[0-9]{1,3}\.[0-9]{4,8}(?![0-9.])|.*[ .]000[ .]000$")


class CaptionPiiCheck(Check):
    """Flags a caption that has an email address or a phone number."""

    name = "caption_pii"
    modality = "caption"
    reasons: Mapping[str, str] = {
        "caption_pii": "The caption contains an email address or a phone number."
    }
    is_rule = True

    def score(self, params: TensorDict, inputs: CheckInputs) -> list[Score]:
        batch = inputs.batch
        is_candidate = pc.match_substring_regex(batch.table["caption"], CANDIDATE_PATTERN)
        has_pii_N = np.array(is_candidate.fill_null(False))
        for index in np.flatnonzero(has_pii_N):
            has_pii_N[index] = any(find_pii_spans(batch.captions[index]))
        return [Score("caption_pii", batch.to_bool_tensor(has_pii_N))]


def find_pii_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and stop index of each email address, and then of each phone number."""
    yield from (match.span() for match in EMAIL_PATTERN.finditer(text))
    for match in PHONE_PATTERN.finditer(text):
        if not match["international"] or _is_international_number(match[0]):
            yield match.span()


def mask_pii(text: str) -> str:
    """Replace each email address and phone number with `MASK`."""
    chunks, position = [], 0
    for start, stop in sorted(find_pii_spans(text)):
        if start >= position:
            chunks += [text[position:start], MASK]
        position = max(position, stop)
    return "".join([*chunks, text[position:]])


def _is_international_number(text: str) -> bool:
    """Return whether `text` starts with a country code and a number of a possible length."""
    import phonenumbers  # few scans need it

    if SIGNED_QUANTITY_PATTERN.match(text):
        return False
    digits = ""
    # Another number may follow, as in "+44 20 7946 0958 24 hours".
    for group in regex.findall("[0-9]+", text.removeprefix("00")):
        digits += group
        if len(digits) >= MIN_INTERNATIONAL_DIGITS and phonenumbers.is_possible_number_string(
            f"+{digits}", phonenumbers.UNKNOWN_REGION
        ):
            return True
    return False


CHECKS = [CaptionPiiCheck()]
