"""mBART and mBART-50: BART with pre-norm. The two put their language tags in different places."""

import dataclasses
import functools
from typing import Any

from transformer_jax.data.tokenizers.languages import Languages
from transformer_jax.data.tokenizers.pretrained import FAIRSEQ_MODEL, TOKENIZER_JSON, JsonVocabulary, added_token
from transformer_jax.data.tokenizers.sentencepiece_vocabulary import parse_model
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.interop import tokenizer_json
from transformer_jax.interop.families import bart
from transformer_jax.interop.tokenizer_files import MARIAN_TAGS, Convention, TokenizerFolder, read_tokenizer

BLOCKS: dict[str, Any] = bart.BLOCKS | {"pre_norm": True}
_CODE = "[a-z]{2,}_[A-Z]{2}"
_FIFTY = "MBart50Tokenizer"
# In the order of their ids, which a folder with only the SentencePiece model does not have.
_FIRST_25 = (
    "ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR lt_LT lv_LV my_MM ne_NP "
    "nl_XX ro_RO ru_RU si_LK tr_TR vi_VN zh_CN"
)
_CODES = {
    "": _FIRST_25,
    "MBartTokenizer": _FIRST_25,
    _FIFTY: (
        f"{_FIRST_25} af_ZA az_AZ bn_IN fa_IR he_IL hr_HR id_ID ka_GE km_KH mk_MK ml_IN mn_MN mr_IN pl_PL ps_AF pt_XX "
        "sv_SE sw_KE ta_IN te_IN th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI"
    ),
}


def _tokenizer(folder: TokenizerFolder) -> Tokenizer | None:
    codes = _CODES.get(folder.settings["tokenizer_class"])
    if folder.has(TOKENIZER_JSON) or not (codes and folder.has(FAIRSEQ_MODEL)):
        return read_tokenizer(folder)
    [model] = folder.read([FAIRSEQ_MODEL]).values()
    # fairseq has four special ids where SentencePiece has three.
    first, last = ["<s>", "<pad>", "</s>", "<unk>"], [*codes.split(), "<mask>"]
    pieces = [*first, *(entry.piece for entry in parse_model(model).pieces[3:]), *last]
    converted = tokenizer_json.from_published(model, pieces, map(added_token, last))
    return folder.tokenizer(JsonVocabulary, {TOKENIZER_JSON: converted}, folder.added_tokens())


FAMILY = dataclasses.replace(
    bart.FAMILY,
    title="mBART",
    read=functools.partial(bart.read_learned, **BLOCKS),
    read_tokenizer=_tokenizer,
    conventions=(
        Convention(
            Languages(tag="{}", source_tag="first", target_tag="forced"),
            _CODE,
            {"tokenizer_class": _FIFTY},
            _FIFTY,
            _CODES[_FIFTY].split(),
        ),
        Convention(Languages(tag="{}", source_tag="last", target_tag="start"), _CODE, {}, "MBartTokenizer"),
        MARIAN_TAGS,
    ),
    only={},
    known=(*bart.FAMILY.known, *bart.FAMILY.only),  # transformers reads neither.
    blocks=BLOCKS,
    write=functools.partial(bart.write_learned, "MBartForConditionalGeneration"),
)
