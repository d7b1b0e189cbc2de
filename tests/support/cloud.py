"""Stand-ins on loopback for the clouds' sign-in services, and for a store that heeds them."""

import json
import re
import time
from datetime import datetime, timezone
from urllib.parse import quote, unquote

from . import s3
from .gateway import Answer, refusal


def _json(body, status=200):
    return Answer(status, {"content-type": "application/json"}, json.dumps(body).encode())


class Cloud:
    """Each sign-in gives a new token, which the store takes for as long as it is in `valid`."""

    def __init__(self, store, service):
        self.store, self.service = store, service
        self.valid, self.issued = {s3.KEY}, []
        self.life, self.region = 3600, None
        self.outage = False  # or the service's answer, where None drops the connection
        self.stale = refusal(400, "ExpiredToken")
        store.rule, service.rule = self._serve, self._sign_in

    def _serve(self, request):
        said = request.headers.get("authorization", "")
        key, region = (re.findall(r"Credential=([^/]+)/\d+/([^/]+)", said) or [("", "")])[0]
        if self.region and region != self.region:
            return self.elsewhere()
        if not key:
            token = said.removeprefix("Bearer ") or request.query.get("sig")
            if token not in self.valid:
                return refusal(401 if token else 403, "InvalidAuthenticationInfo")
            path, mark, query = request.target.partition("?")
            request.target = quote(unquote(path)) + (mark + query) * request.is_listing
            request.headers = request.headers | {"authorization": f"Bearer {s3.KEY}"}
        elif token := request.headers.get("x-amz-security-token"):
            if token not in self.valid:
                return self.stale
        elif key not in self.valid:
            return refusal(403, "InvalidAccessKeyId")
        return request.forward()

    def elsewhere(self):
        return refusal(301, "PermanentRedirect", x_amz_bucket_region=self.region)

    def issue(self):
        self.issued.append(token := f"hush-{len(self.issued)}")
        self.valid.add(token)
        return token

    def aws_keys(self):
        expiry = datetime.fromtimestamp(time.time() + self.life, timezone.utc)
        return {
            "AccessKeyId": s3.KEY,
            "SecretAccessKey": s3.SECRET,
            "SessionToken": self.issue(),
            "Expiration": expiry.strftime("%Y-%m-%dT%H:%M:%SZ"),
        }

    def _sign_in(self, request):
        path = request.target.partition("?")[0]
        if self.outage is not False:
            return self.outage
        if action := re.search(r"Action=(\w+)", request.body.decode()):
            keys = "".join(f"<{name}>{own}</{name}>" for name, own in self.aws_keys().items())
            result = f"<{action[1]}Result><Credentials>{keys}</Credentials></{action[1]}Result>"
            return Answer(200, {}, f"<{action[1]}Response>{result}</{action[1]}Response>".encode())
        if path == "/federation/credentials":
            keys = {name[0].lower() + name[1:]: own for name, own in self.aws_keys().items()}
            expiry = int(time.time() + self.life) * 1000
            return _json({"roleCredentials": keys | {"expiration": expiry}})
        if path == "/latest/api/token":
            return Answer(200, {"x-aws-ec2-metadata-token-ttl-seconds": "21600"}, b"session")
        if path.endswith("/security-credentials/"):
            return Answer(200, {}, b"role")
        if path.endswith(("/role", "/process")):
            keys = self.aws_keys()
            return _json(keys | {"Token": keys["SessionToken"], "Version": 1, "Code": "Success"})
        if path.endswith("token"):
            token = {"access_token": self.issue(), "token_type": "Bearer", "expires_in": self.life}
            return _json(token | {"expires_on": str(int(time.time() + self.life))})
        return Answer(404)
