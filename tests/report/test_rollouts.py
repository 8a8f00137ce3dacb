import numpy as np
from selenium.webdriver.common.keys import Keys

from aligner.rollouts.summarize import without_rewards
from tests.report.made_runs import healthy_rows, make_run, rollout


def show_one(page, tmp_path, response, **fields):
    page.show(make_run(tmp_path / "a", healthy_rows(1), {1: [rollout(0, 1, response, **fields)]}))


def test_every_step_of_a_short_run_is_offered_and_a_sample_says_that_it_is_one(page, tmp_path):
    batches = {step: [rollout(0, 0)] for step in range(1, 18)} | {18: [rollout(i, i) for i in range(64)]}
    page.show(make_run(tmp_path / "a", healthy_rows(18), batches))
    assert page.texts("#choice option")[2:] == [f"Step {step}" for step in range(1, 19)]
    assert page.text("#sample").startswith("A sample of 32 of 64 rollouts")
    assert page.text("#rollouts button").startswith("Showing 16 of 32") and "id 63 " in page.texts(".about")[0]
    page.select("order", "worst first")
    assert "id 0 " in page.texts(".about")[0]
    page.select("choice", "Step 17")
    assert page.text("#sample") == "The whole set of 1 rollout."


def test_the_runs_best_and_worst_rollouts_are_there_even_from_steps_that_are_not_offered(page, tmp_path):
    batches = {step: [rollout(0, 2), rollout(1, 3)] for step in range(1, 100)}
    batches[2][1] = rollout(1, 9, "the best")
    batches[4][0] = rollout(0, 1, "the worst")
    batches[6][0] = rollout(0, 0, "no function applied", reward_parts={})
    page.show(make_run(tmp_path / "a", healthy_rows(99), batches))
    assert not {"Step 2", "Step 4"} & set(page.texts("#choice option"))
    assert "A sample of 50 of the 99 steps" in page.text("#sample")
    for which, step in (("best", 2), ("worst", 4)):
        page.select("choice", f"{which.capitalize()} of the run")
        assert page.texts(".response")[0] == f"the {which}</s>" and page.texts(".about")[0].startswith(f"step {step} ")
        assert f"The 5 {which} by reward, of the 197 training rollouts" in page.text("#sample")


def test_with_no_rewards_the_best_rollout_is_the_closest_to_the_teacher(page, tmp_path):
    def at_distance(kl, response):
        return rollout(0, 0, response, reward_parts={}, ref_logprobs=np.full(len(response) + 1, -0.5 - kl, np.float32))

    batches = {1: [at_distance(1, "close but long"), at_distance(2, "a")], 2: [at_distance(3, "far")]}
    page.show(make_run(tmp_path / "a", [without_rewards(row) for row in healthy_rows(2)], batches))
    page.select("choice", "Best of the run")
    assert page.texts(".response") == ["close but long</s>", "a</s>", "far</s>"]


def test_before_and_after_counts_all_prompts_and_shows_those_that_got_worse(page, tmp_path):
    after = [1] * 50 + [0] * 12 + [-1, -2]
    validations = {
        0: [rollout(i, 0, prompt=f"prompt {i}") for i in range(64)],
        9: [rollout(i, reward, prompt=f"prompt {i}") for i, reward in enumerate(after)],
    }
    page.show(make_run(tmp_path / "a", healthy_rows(9), validations=validations))
    summary = "Of 64 validation prompts, 50 improved from step 0 to step 9, 2 got worse and 12 scored the same."
    assert page.text("#changes").startswith(summary)
    assert page.texts(".worse .prompt") == ["prompt 63", "prompt 62"]
    assert page.text(".better button").startswith("Showing 4 of 50")
    page.find(".better button").click()
    assert len(page.texts(".better .prompt")) == 50


def test_before_and_after_compares_by_prompt_across_samples_and_sets(page, tmp_path):
    def group(source, prompt, rewards):
        return [rollout(i, r, f"got {r}", prompt, group=ord(prompt), source=source) for i, r in enumerate(rewards)]

    validations = {
        0: group("math", "A", [1, 1, 0]) + group("code", "B", [0, 0, 0]) + group("code", "C", [0]),
        9: group("code", "B", [0, 1, 1]) + group("math", "A", [1, 0, 0]),
    }
    page.show(make_run(tmp_path / "a", healthy_rows(9), validations=validations))
    assert page.texts(".worse .change .note") == [
        "Prompt of math",
        "Step 0: mean reward 0.6667 of 3 responses; this one has 1",
        "Step 9: mean reward 0.3333 of 3 responses; this one has 0",
    ]
    assert page.texts(".better .text") == ["B", "got 0", "got 1"]
    assert "only one of the two validations has them: 1 prompt." in page.text("#changes")


def test_before_and_after_says_when_it_holds_only_the_largest_changes(page, tmp_path, monkeypatch):
    monkeypatch.setattr("aligner.report.page_data._COMPARED_CHARACTERS", 1)
    validations = {step: [rollout(i, -step * (i + 1), prompt=str(i)) for i in range(5)] for step in (0, 1)}
    page.show(make_run(tmp_path / "a", healthy_rows(1), validations=validations))
    assert page.text(".worse > :is(h3, p)") == "Got worse: 5 prompts This page holds a sample: the 2 that changed most."
    assert page.texts(".worse .prompt") == ["4", "3"]


def test_token_colours_have_a_scale_whose_ends_are_the_colours_of_its_figures(page, tmp_path):
    show_one(page, tmp_path, "abcd")
    assert page.texts(".ramp span") == ["≤ -1", "0", "≥ 1"]
    colours = page.run("return [...document.querySelectorAll('.token')].map(e => getComputedStyle(e).backgroundColor)")
    ramp = page.find(".ramp i").value_of_css_property("background-image")
    assert len(set(colours)) == 5 and ramp == f"linear-gradient(to right, {', '.join(colours[::2])})"
    page.select("colour", "KL")
    assert page.texts(".ramp span") == ["≤ -0.25", "0", "≥ 0.25"]


def test_empty_responses_and_tokens_of_no_width_are_visible(page, tmp_path):
    batch = [rollout(0, 1, "a\u200b\n\n\x00e\u0301語"), rollout(1, 0, "")]
    page.show(make_run(tmp_path / "a", healthy_rows(1), {1: batch}, {0: batch[1:], 1: batch[1:]}))
    widths = page.run("return [...document.querySelectorAll('.token')].map(e => e.getBoundingClientRect().width)")
    assert len(widths) == sum(each.response_length for each in batch) and min(widths) >= 4
    assert page.texts("#rollouts .blank") == ["(empty response)"]
    assert page.texts("#changes .blank") == ["(empty response)"] * 2


def test_right_to_left_text_is_ordered_from_the_right(page, tmp_path):
    text = "שלום abc עולם!"
    batch = [rollout(0, 1, text, prompt=f"user\n{text}")]
    page.show(make_run(tmp_path / "a", healthy_rows(1), {1: batch}, {0: batch, 1: batch}))
    lefts = """
        const nodes = [];
        const walker = document.createTreeWalker(document.querySelector(arguments[0]), NodeFilter.SHOW_TEXT);
        while (walker.nextNode()) nodes.push(walker.currentNode);
        return [..."!עacש"].map((character) => {
          const node = nodes.find((each) => each.data.includes(character));
          const range = new Range();
          range.setStart(node, node.data.indexOf(character));
          range.setEnd(node, node.data.indexOf(character) + 1);
          return range.getBoundingClientRect().left;
        })"""
    for selector in ("#rollouts .response", "#rollouts .prompt", ".change > :last-child .text"):
        positions = page.run(lefts, selector)
        assert positions == sorted(set(positions)), selector


def test_tokens_can_be_read_by_keyboard_by_touch_and_as_a_table(page, tmp_path):
    show_one(page, tmp_path, "abcd", mask=np.array([1, 1, 0, 1, 1], bool), turn_lengths=np.array([2, 2]))
    page.find(".response").send_keys(Keys.RIGHT)
    assert page.text(".token-numbers") == 'Token 2, "b": advantage -0.5, KL 0.25, log-prob -0.5'
    page.tap(page.find(".context"))
    assert page.text(".token-numbers") == 'Token 3, "c": context: not sampled, not trained on'
    page.find("#rollouts summary").send_keys(Keys.ENTER)
    page.wait_for(lambda: page.texts("#rollouts table"))
    assert [row[2] for row in page.table("#rollouts table")] == ["advantage", "-1", "-0.5", "context", "0.5", "1"]


def test_a_damaged_dump_is_named_and_the_others_are_offered(page, tmp_path):
    run = make_run(tmp_path / "a", healthy_rows(3), {step: [rollout(step, step)] for step in (1, 2, 3)})
    damaged = run / "rollouts/step_000002.parquet"
    damaged.write_bytes(damaged.read_bytes()[:100])
    (run / "tokenizer.json").unlink()
    page.show(run)
    assert page.texts(".finding") == [f"{damaged} is damaged, so its rollouts are not shown."]
    assert page.texts("#choice option")[2:] == ["Step 1", "Step 3"]
    assert page.texts(".response") == ["fine"] and "no tokenizer.json" in page.text("#sample")
