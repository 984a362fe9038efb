import pytest

pytestmark = pytest.mark.slow


def test_the_lstm_beats_always_guessing_a_space(run_example):
    # About a sixth of the made-up letters are spaces.
    assert float(run_example("shakespeare_lstm.py", "--rounds", 8).split()[-1]) > 0.3


def test_the_cnn_learns_ten_classes(run_example):
    pytest.importorskip("torch")
    assert float(run_example("pytorch_cnn_by_writer.py", "--rounds", 8).split()[-1]) > 0.5


def test_one_augmenter_feeds_keras_from_several_threads(run_example):
    lines = run_example("fast_augmenter.py").splitlines()
    accuracy, threads = (float(line.split()[-1]) for line in lines[-2:])
    assert accuracy > 0.9 and threads > 1


def test_the_u_net_finds_the_walls_and_goes_on_from_a_stop(run_example, tmp_path):
    run_example("segment_membranes.py", "--rounds", 1, "--out", tmp_path)
    assert float(run_example("segment_membranes.py", "--rounds", 4, "--out", tmp_path).split()[-1]) > 0.6


@pytest.mark.filterwarnings("ignore::fedloom.FedloomWarning")
def test_the_forecast_beats_repeating_the_last_reading(run_example):
    _, ours, _, repeated, *_ = run_example("forecast_air.py", "--rounds", 2).splitlines()[-1].split()
    assert float(ours) < 0.7 * float(repeated)


def test_lora_lowers_the_perplexity_and_leaves_an_adapter(run_example, hugging_face, tmp_path):
    import tokenizers

    transformers, words = hugging_face[0], ["thou", "art", "my", "good", "lord"]
    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}))
    vocabulary.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary).save_pretrained(tmp_path)
    config = transformers.GPT2Config(
        vocab_size=5, n_embd=16, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0, initializer_range=0.3
    )
    transformers.set_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    (tmp_path / "plays.txt").write_text("\n\n".join(f"ROLE {n}:\n{'my good lord ' * 160}" for n in range(10)))
    options = "--data", tmp_path / "plays.txt", "--model", tmp_path, "--adapter", tmp_path / "adapter"
    before, after = run_example("lora_shakespeare.py", *options, "--rounds", 3, "--ffa").splitlines()[-2:]
    assert float(after.split()[-1]) < float(before.split()[-1])
    assert (tmp_path / "adapter" / "adapter_model.safetensors").is_file()
