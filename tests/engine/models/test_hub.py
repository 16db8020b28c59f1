import pytest

from radixserve.engine import StartupError
from radixserve.engine.models.checkpoint import locate, model_files
from tests.engine.helpers import generate, make_engine, random_prompt
from tests.engine.models.checks import edit_config
from tests.mock_hub import MEMBERS_TOKEN
from tests.tiny_models import save_tiny_model


@pytest.mark.parametrize("max_shard_size", ["1GB", "60KB"])
@pytest.mark.parametrize(("lists_files", "has_error_codes"), [(True, True), (False, True), (False, False)])
def test_a_model_is_downloaded_whole_and_once(mock_hub, lists_files, has_error_codes, max_shard_size):
    mock_hub.lists_files, mock_hub.has_error_codes = lists_files, has_error_codes
    original = save_tiny_model(mock_hub.add("owner/model"), max_shard_size=max_shard_size)
    needed = {path.name for path in model_files(original)}
    for unneeded in ("pytorch_model.bin", "consolidated.safetensors", "model-old.safetensors"):
        (original / unneeded).touch()
    folder = locate("owner/model")
    assert {path.name for path in folder.iterdir()} == needed
    mock_hub.folders.clear()
    assert locate("owner/model") == folder


def test_a_file_that_fails_to_download_is_not_taken_for_absent(mock_hub):
    save_tiny_model(mock_hub.add("owner/model"))
    mock_hub.lists_files, mock_hub.broken_files = False, {"generation_config.json"}
    with pytest.raises(StartupError, match=r"generation_config\.json can't be downloaded"):
        locate("owner/model")
    mock_hub.broken_files.clear()
    assert (locate("owner/model") / "generation_config.json").exists()


def test_an_unsupported_model_is_refused_before_its_weights_come(mock_hub):
    edit_config(save_tiny_model(mock_hub.add("owner/model")), alibi=True)
    with pytest.raises(StartupError, match="ALiBi"):
        locate("owner/model")
    assert mock_hub.downloads == ["config.json"]


def test_a_gated_model_asks_for_a_token_and_loads_with_one(mock_hub, monkeypatch):
    save_tiny_model(mock_hub.add("owner/model"))
    mock_hub.gated.add("owner/model")
    with pytest.raises(StartupError, match=r"'owner/model' is gated: .*HF_TOKEN"):
        locate("owner/model")
    monkeypatch.setenv("HF_TOKEN", MEMBERS_TOKEN)
    assert (locate("owner/model") / "model.safetensors").exists()


@pytest.mark.parametrize("has_error_codes", [True, False])
@pytest.mark.parametrize("name", ["owner/modle", "models/owner/model", "my model"])
def test_a_mistyped_id_says_so(mock_hub, name, has_error_codes):
    mock_hub.has_error_codes = has_error_codes
    with pytest.raises(StartupError, match=r"neither a folder nor on the hub: check its spelling.*HF_TOKEN"):
        locate(name)


def test_a_repository_that_holds_no_such_model_says_what_it_lacks(mock_hub):
    mock_hub.add("owner/model-GGUF")
    with pytest.raises(StartupError, match=r"has no config\.json"):
        locate("owner/model-GGUF")


def test_the_revision_setting(mock_hub):
    main, old = (save_tiny_model(mock_hub.add("owner/model", b), seed=len(b)) for b in ("main", "old"))

    def reply(model, **settings):
        return generate(make_engine(model, **settings), random_prompt(5)).token_ids

    assert reply("owner/model") == reply(main) != reply(old)
    # The revision is not the draft model's.
    draft = {"method": "draft", "model": str(main)}
    assert reply("owner/model", revision="old", speculative=draft) == reply(old)
    assert locate("owner/model", old.name) == locate("owner/model", "old")
    with pytest.raises(StartupError, match="has no revision 'odl'"):
        reply("owner/model", revision="odl")
    with pytest.raises(StartupError, match="setting revision: applies to a hub id"):
        reply(main, revision="old")
