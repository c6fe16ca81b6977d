"""A name server on loopback, standing in for Docker's."""

import socketserver
import threading

import dns.message
import dns.rdatatype
import dns.rrset


class NameServer(socketserver.UDPServer):
    """Answers for every name with `addresses`, at first none, during a `with` block."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Lookup)
        self.addresses: list[str] = []
        self.lookups = 0  # Those for addresses that have been answered.
        self.port = self.server_address[1]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Lookup(socketserver.DatagramRequestHandler):
    def handle(self):
        query = dns.message.from_wire(self.rfile.read())
        (question,) = query.question
        response = dns.message.make_response(query)
        if question.rdtype == dns.rdatatype.A:
            for address in self.server.addresses:
                response.answer.append(dns.rrset.from_text(question.name, 0, "IN", "A", address))
            self.server.lookups += 1
        self.wfile.write(response.to_wire())
