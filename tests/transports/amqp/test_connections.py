from babelqueue.transports.amqp.connections import Connection
from babelqueue.transports.amqp.options import parameters_of


def test_requests_run_in_the_order_that_they_were_made(broker):
    connection, done = Connection(parameters_of(broker.address)), []
    for number in range(0, 200, 2):
        connection.tell(lambda number=number: done.append(number))
        connection.ask(lambda reply, number=number: reply(done.append(number + 1)))
    connection.close()
    assert done == list(range(200))
