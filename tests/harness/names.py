"""A name server on loopback, standing in for Docker's."""

import socketserver
import threading

import dns.message
import dns.rdatatype
import dns.rrset


class NameServer(socketserver.UDPServer):
    """Answers for every name with `addresses`, which may be replaced, during a `with` block."""

    def __init__(self, addresses: list[str]):
        super().__init__(("127.0.0.1", 0), _Lookup)
        self.addresses = addresses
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
            records = dns.rrset.from_text_list(question.name, 0, "IN", "A", self.server.addresses)
            response.answer.append(records)
        self.wfile.write(response.to_wire())
