from babelqueue.transports.amqp.links import Link
from babelqueue.transports.amqp.options import parameters_of


def test_requests_run_in_the_order_that_they_were_made(broker):
    link, done = Link(parameters_of(broker.address)), []
    for number in range(0, 200, 2):
        link.tell(lambda number=number: done.append(number))
        link.ask(lambda reply, number=number: reply(done.append(number + 1)))
    link.close()
    assert done == list(range(200))
