// A real OpenID provider on loopback, with a new key: node issuer.mjs PORT ALGORITHM
import { generateKeyPairSync, randomUUID } from "node:crypto";
import Provider from "oidc-provider";

const [port, alg] = process.argv.slice(2);

function newKey(algorithm) {
  const [type, options] = {
    RS256: ["rsa", { modulusLength: 2048 }],
    ES256: ["ec", { namedCurve: "P-256" }],
    EdDSA: ["ed25519", {}],
  }[algorithm];
  const key = generateKeyPairSync(type, options).privateKey.export({ format: "jwk" });
  return { ...key, kid: randomUUID(), alg: algorithm, use: "sig" };
}

const server = { audience: "acpgate", scope: "tenant:admin", accessTokenFormat: "jwt", jwt: { sign: { alg } } };
const provider = new Provider(`http://127.0.0.1:${port}`, {
  jwks: { keys: [newKey(alg)] },
  clients: [
    {
      client_id: "backend",
      client_secret: "secret",
      grant_types: ["client_credentials"],
      response_types: [],
      id_token_signed_response_alg: alg,
    },
  ],
  features: {
    clientCredentials: { enabled: true },
    resourceIndicators: { enabled: true, defaultResource: () => "urn:acpgate", getResourceServerInfo: () => server },
  },
  extraTokenClaims: () => ({ org: "acme" }),
});
provider.listen(Number(port), "127.0.0.1");
