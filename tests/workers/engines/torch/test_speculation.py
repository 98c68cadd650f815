from array import array

from jetfarm.workers.engines.torch.speculation import Controller, Guess, guess_from_repeats

GUESS = Guess((1, 2, 3, 4, 5, 6, 7), matched=12)


def test_the_longest_earlier_match_gives_the_guess():
    tokens = array("i", [1, 2, 3, 10, 11, 12, 13, 14, 15, 16, 9, 2, 3, 20, 1, 2, 3])
    assert guess_from_repeats(tokens) == Guess((10, 11, 12, 13, 14, 15, 16), matched=3)


def test_a_short_loop_is_guessed_to_go_on():
    assert guess_from_repeats(array("i", [9, 1, 2, 1, 2])).tokens == (1, 2, 1, 2, 1, 2, 1)


def test_there_is_no_guess_without_a_repeat_of_whole_tokens():
    assert guess_from_repeats(array("i", [5])) is None
    assert guess_from_repeats(array("i", [1 << 8, 2 << 8, 0, 1, 2])) is None  # its bytes repeat, one byte along


def test_drafting_stops_after_misses_and_returns_after_hits():
    controller = Controller(step_s=0.01, row_s=0.001, free_rows=32)
    lengths = []
    for produced in ([0], [1]):
        for _ in range(200):
            controller.observe_tokens(GUESS, True, produced)
        lengths.append(controller.length(GUESS, True, controller.break_even(rows=1)))
    assert lengths == [0, 7]


def test_a_fuller_batch_gets_shorter_drafts():
    controller = Controller(step_s=0.01, row_s=0.0003, free_rows=32)
    lengths = [controller.length(GUESS, True, controller.break_even(rows)) for rows in (1, 16, 64)]
    assert lengths == [4, 1, 0]


def test_rows_that_prove_dear_end_the_drafting():
    controller = Controller(step_s=0.01, row_s=0.0003, free_rows=32)
    for _ in range(200):
        for rows in (1, 16):
            controller.observe_step(rows, 0.001 + rows * 0.01)
    assert controller.length(GUESS, True, controller.break_even(rows=1)) == 0
