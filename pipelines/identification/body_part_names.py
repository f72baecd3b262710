"""The body parts that a description, a Body Part Examined value or a coil name mentions."""

import re
import unicodedata
from enum import Enum, auto
from functools import lru_cache


class BodyPart(Enum):
    """Whether a name, series or study refers to the head."""

    HEAD = auto()
    OTHER = auto()
    UNKNOWN = auto()


def normalise_name(name: str) -> str:
    """Return `name` in lower case, without diacritics, and with spaces for underscores and full stops."""
    decomposed = unicodedata.normalize("NFKD", name).casefold().replace("_", " ").replace(".", " ")
    return "".join(character for character in decomposed if not unicodedata.combining(character))


def _compile_terms(*, stems: str, words: str) -> re.Pattern[str]:
    """Compile the whitespace-separated patterns: `stems` match anywhere, `words` only between non-letters."""
    stem_pattern, word_pattern = ("|".join(normalise_name(terms).split()) for terms in (stems, words))
    return re.compile(f"{stem_pattern}|(?<![a-z])(?:{word_pattern})(?![a-z])")


_HEAD = _compile_terms(
    stems="""
        brain head skull cran[ie] krani cereb cerveau cervello encef enceph kopf schae?del hirn hjern hjarn
        hersen schedel hoofd huvud aivo beyin mozg mozk cabez cabeca orbit pituit hypoph hipofis ipofisi
        голов мозг 头 頭 脑 腦 脳 颅 뇌 두부
    """,
    words="tete testa hodet? hovede?t? paan? g[lł]ow[ay] hlav[ay] caput sella iacs?",
)
_OTHER = _compile_terms(
    stems="""
        spine(?!cho) spinal wirbel rachi[sd] column colonn coluna wervel ryggrad ranka rangan kregos omurga myelo
        lumb lomba lombo lomber cervical cervico cervix servikal thora[cx] tora[cx] sacr[aou] sakr[aou]
        knee knie genou rodilla ginocchi joelho kolan kolen shoulder schulter epaule hombro spalla schouder
        elbow ellbogen ellenbogen wrist poignet muneca ankle cheville tobillo caviglia tornozelo gelenk joint arthro
        hanche cadera quadril hue?ft femur femor humer tibia schenkel thigh forearm finger extrem brachial
        pelvi becken bekken bassin bacino prostat rect(?:um|al) rekt(?:um|al) uter(?:us|o) ovar(?:y|i) bladder
        abdom addom oberbauch hepat higado fegato pancrea pankrea kidney renal mrcp enterogra sellink
        breast mamm[ao] mammell chest heart cardi[ao] kardi[ao] coeur corazon carotid
        headneck whole\\s?body ganzkorper torso
        колен позвоноч спинн плеч сустав простат предстат молочн брюшн
        膝 脊 椎 肩 髋 股 踝 腹 乳 肝 盆 骨盤 前列腺 前立腺 心脏 心臓 무릎 척추 요추 경추 어깨 복부 유방 전립선
    """,
    words="""
        [hbl]ws [clt]wk (?:[0-9]+|us|hd)?ctl[0-9]* isg tmj neck hals cuello cou collo rygg? kna kne knæ polv(?:i|en) diz
        hips? heup anca hands? mano foot feet fuss pied piede? arm leg calf coude codo ombro omuz
        liver leber foie nieren? herz seins? mamas? meme brust borst
    """,
)
# Terms that contain a word of one list but have another meaning.
_FALSE_MATCHES = re.compile(
    r"(?:(?<=femoral )|(?<=humeral )|(?<=radial )|(?<=pancreatic ))head|head(?= of )|head[ -]?first|cranio[ -]?caud"
    r"|(?:(?<=huft)|(?<=hueft)|(?<=femur)|(?<=humerus)|(?<=pankreas))kopf"
    r"|(?:tete|testa|cabeza|cabeca)(?= (?:del? |du |do )?(?:fem|hum))|(?<=股骨)[头頭]|(?<=спинного )мозга"
    r"|(?:cortico|cerebro)[ -]?spinal"
)


@lru_cache(maxsize=1000)
def find_body_parts(text: str) -> frozenset[BodyPart]:
    """Return the body parts that `text` mentions: HEAD, OTHER, both (as in "brain and spine") or neither."""
    name = _FALSE_MATCHES.sub(" ", normalise_name(text))
    patterns = {BodyPart.HEAD: _HEAD, BodyPart.OTHER: _OTHER}
    return frozenset(part for part, pattern in patterns.items() if pattern.search(name))


def has_only_other_parts(text: str) -> bool:
    """Return whether `text` mentions another body part and not the head."""
    return find_body_parts(text) == {BodyPart.OTHER}
