from jetfarm.dispatcher.measure import OPEN_ENDED_TOKENS, measure
from jetfarm.protocol.bodies import ChatBody, CompletionBody, Message


def test_an_echo_with_no_answer_may_fill_the_context_and_is_not_taken_for_an_open_ended_job():
    size = measure("t", CompletionBody(prompt=[7] * 64, echo=True, max_tokens=0))
    assert (size.answer_tokens, size.context_tokens, size.work > 0) == (0, 64, True)
    assert measure("t", ChatBody(messages=[Message("user", "Hi")])).answer_tokens == OPEN_ENDED_TOKENS
