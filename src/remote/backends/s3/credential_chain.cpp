#include "remote/backends/s3/credential_chain.hpp"

#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "mstore/error.hpp"
#include "net/dates.hpp"
#include "net/retry.hpp"
#include "remote/backends/s3/endpoints.hpp"
#include "remote/backends/s3/fault.hpp"
#include "remote/backends/s3/program.hpp"

namespace mstore::remote::s3 {
namespace {

using Found = std::optional<Credentials>;

Credentials temporary_key(std::string id, std::string secret, std::string token, const std::string& expiry) {
  Credentials key{std::move(id), std::move(secret), std::move(token), net::parse_iso_date(expiry)};
  if (key.id.empty() || key.secret.empty())
    throw RemoteError("its answer lacks AccessKeyId or SecretAccessKey");
  if (!expiry.empty() && !key.expiry) throw RemoteError("its answer's Expiration is not an ISO 8601 time");
  return key;
}

/// Names the source in the key, or in the failure.
template <typename Fetch>
Credentials fetch_from(const std::string& source, const Fetch& fetch) {
  try {
    Credentials key = fetch();
    key.source = source;
    return key;
  } catch (const RemoteError& error) {
    throw RemoteError(cat("cannot get a key from ", source, ": ", error.what()), error.status(),
                      error.code());
  }
}

std::string body_if_ok(net::Response response, std::string_view secret = "") {
  if (response.ok()) return std::move(response.body);
  const Fault fault = Fault::in(response.body);
  throw RemoteError("it answers " + fault.describe(response.status, {secret}), response.status, fault.code);
}

std::string token_in_file(const std::string& path) {
  const std::optional<std::string> text = read_small_file(path);
  if (!text) throw RemoteError(cat("the token's file ", quote(path), " cannot be read"));
  return std::string(trimmed(*text));
}

class Chain {
 public:
  Chain(const net::Call& call, const net::Client& client, const Settings& settings)
      : call_(call),
        client_(client),
        settings_(settings),
        profile_("the profile " + quote(settings.profile)) {}

  Credentials find() const {
    if (Found key = from_environment()) return *key;
    if (!settings_.in_profile("role_arn").empty() && settings_.in_profile("web_identity_token_file").empty())
      refuse("assumes a role");
    if (Found key = from_web_identity()) return *key;
    // Tools that sign in for the user leave these settings beside a `credential_process` of their own.
    for (const char* key : {"sso_session", "sso_start_url", "login_session"}) {
      if (!settings_.in_profile(key).empty() && settings_.in_profile("credential_process").empty() &&
          settings_.in_profile("aws_access_key_id").empty())
        refuse("signs in through SSO or a browser");
    }
    if (Found key = from_file(settings_.credentials)) return *key;
    if (Found key = from_process()) return *key;
    if (Found key = from_file(settings_.config)) return *key;
    if (Found key = from_container()) return *key;
    return from_instance().value_or(Credentials());
  }

 private:
  [[noreturn]] void refuse(std::string_view how) const {
    throw UnsupportedError(
        cat(profile_, " ", how,
            ", which mstore leaves to the AWS command; set AWS_PROFILE to "
            "a new profile that has 'credential_process = aws configure export-credentials "
            "--format process --profile ",
            printable(settings_.profile), "'"));
  }

  Found from_environment() const {
    const auto get = [&](const char* name) { return std::string(trimmed(settings_.variable(name))); };
    Credentials key{get("AWS_ACCESS_KEY_ID"), get("AWS_SECRET_ACCESS_KEY"), get("AWS_SESSION_TOKEN"),
                    std::nullopt, "AWS_ACCESS_KEY_ID"};
    if (key.id.empty()) return std::nullopt;
    if (key.secret.empty()) throw ArgumentError("AWS_ACCESS_KEY_ID is set, but AWS_SECRET_ACCESS_KEY is not");
    if (key.token.empty()) key.token = get("AWS_SECURITY_TOKEN");
    return key;
  }

  Found from_file(const Settings::File& file) const {
    Credentials key{file.get("aws_access_key_id"), file.get("aws_secret_access_key"),
                    file.get("aws_session_token"), std::nullopt, cat(profile_, " in ", quote(file.path))};
    if (key.id.empty()) return std::nullopt;
    if (key.secret.empty())
      throw ArgumentError(key.source + " has aws_access_key_id, but no aws_secret_access_key");
    if (key.token.empty()) key.token = file.get("aws_security_token");
    return key;
  }

  Found from_web_identity() const {
    const std::string path = settings_.get("AWS_WEB_IDENTITY_TOKEN_FILE", "web_identity_token_file");
    if (path.empty()) return std::nullopt;
    const std::string role = settings_.get("AWS_ROLE_ARN", "role_arn");
    if (role.empty())
      throw ArgumentError("a web identity's token file is set, but no role; set AWS_ROLE_ARN or role_arn");
    const std::string session = settings_.get("AWS_ROLE_SESSION_NAME", "role_session_name");
    const net::Url service = token_service(settings_);
    return fetch_from(
        cat("the web identity for the role '", printable(role), "' at ", printable(service.shown())), [&] {
          const std::string token = token_in_file(path);
          const std::string form = canonical_query({{"Action", "AssumeRoleWithWebIdentity"},
                                                    {"Version", "2011-06-15"},
                                                    {"RoleArn", role},
                                                    {"RoleSessionName", session.empty() ? "mstore" : session},
                                                    {"WebIdentityToken", token}});
          const net::Request request{.method = "POST",
                                     .url = service.text() + "/",
                                     .headers = {{"content-type", "application/x-www-form-urlencoded"}},
                                     .body = bytes_of(form)};
          net::Response response = net::send_with_retries(client_, call_, request);
          // The service could not reach the identity's provider, and says so with a 400.
          for (net::Retry retry(call_, 4);
               Fault::in(response.body).code == "IDPCommunicationError" && retry.again(response);)
            response = net::send_with_retries(client_, call_, request);
          const Xml answer = Xml::parse(body_if_ok(response, token)).value_or(Xml());
          const auto field = [&](std::string_view name) {
            return std::string(
                trimmed(answer.text_at({"AssumeRoleWithWebIdentityResult", "Credentials", name})));
          };
          return temporary_key(field("AccessKeyId"), field("SecretAccessKey"), field("SessionToken"),
                               field("Expiration"));
        });
  }

  Found from_process() const {
    const std::string command = settings_.in_profile("credential_process");
    if (command.empty()) return std::nullopt;
    const auto words = split_command(command);
    if (!words || words->empty())
      throw ArgumentError(cat("credential_process of ", profile_, " leaves a quote open"));
    // Its arguments may hold a secret.
    return fetch_from(cat("the credential_process ", quote(words->front()), " of ", profile_),
                      [&] { return parse_credentials(output_of(call_, *words)); });
  }

  Found from_container() const {
    const std::string relative = settings_.variable("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
    const std::string full = settings_.variable("AWS_CONTAINER_CREDENTIALS_FULL_URI");
    if (relative.empty() && full.empty()) return std::nullopt;
    const std::optional<net::Url> url =
        net::Url::parse(relative.empty() ? full : "http://169.254.170.2" + relative);
    if (!url || !may_serve_container_keys(*url))
      throw ArgumentError(
          cat("AWS_CONTAINER_CREDENTIALS_", relative.empty() ? "FULL" : "RELATIVE",
              "_URI must lead to an https address, to this host, or to the agent of ECS or EKS"));
    // The path is as good as a secret.
    return fetch_from("the container's role at " + printable(url->origin()), [&] {
      net::Request request{.url = url->text(),
                           .direct = url->scheme == "http",
                           .timeout = std::min(net::patience(call_), std::chrono::milliseconds(5000))};
      const std::string path = settings_.variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE");
      const std::string token =
          path.empty() ? settings_.variable("AWS_CONTAINER_AUTHORIZATION_TOKEN") : token_in_file(path);
      if (!token.empty()) request.headers.emplace_back("authorization", token);
      return parse_credentials(body_if_ok(net::send_with_retries(client_, call_, request), token));
    });
  }

  static bool may_serve_container_keys(const net::Url& url) {
    for (const char* host : {"localhost", "[::1]", "169.254.170.2", "169.254.170.23", "[fd00:ec2::23]"}) {
      if (url.host == host) return true;
    }
    return url.scheme == "https" || (url.host.starts_with("127.") && url.host_is_an_address());
  }

  Found from_instance() const {
    if (settings_.is_true("AWS_EC2_METADATA_DISABLED", "")) return std::nullopt;
    std::string base = settings_.get("AWS_EC2_METADATA_SERVICE_ENDPOINT", "ec2_metadata_service_endpoint");
    const std::string mode =
        settings_.get("AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE", "ec2_metadata_service_endpoint_mode");
    if (base.empty()) base = lower_case(mode) == "ipv6" ? "http://[fd00:ec2::254]" : "http://169.254.169.254";
    base = endpoint_url(base, "AWS_EC2_METADATA_SERVICE_ENDPOINT").text();
    const unsigned attempts =
        settings_.count("AWS_METADATA_SERVICE_NUM_ATTEMPTS", "metadata_service_num_attempts").value_or(1);
    const std::chrono::seconds timeout(
        settings_.count("AWS_METADATA_SERVICE_TIMEOUT", "metadata_service_timeout").value_or(1));
    net::Request request{.method = "PUT",
                         .url = base + "/latest/api/token",
                         .headers = {{"x-aws-ec2-metadata-token-ttl-seconds", "21600"}},
                         .direct = true,
                         .timeout = timeout};
    net::Response response;
    try {
      response = net::send_with_retries(client_, call_, request, attempts);
      // Throttled, as when all of a host's workers start at once: so it is there, and worth waiting for.
      if (net::is_transient(response.status)) response = net::send_with_retries(client_, call_, request);
    } catch (const net::ConnectionError& error) {
      // A hop limit keeps this one answer from a container, where the older way may still work.
      if (error.kind() != net::ConnectionError::Kind::stalled) return std::nullopt;
    }
    request.method = "GET";
    request.url = base + "/latest/meta-data/iam/security-credentials/";
    request.headers.clear();
    const bool has_session = response.ok();
    if (has_session) {
      request.headers.emplace_back("x-aws-ec2-metadata-token", trimmed(response.body));
    } else if (settings_.is_true("AWS_EC2_METADATA_V1_DISABLED", "ec2_metadata_v1_disabled")) {
      return std::nullopt;
    }
    try {
      response = net::send_with_retries(client_, call_, request, has_session ? 0 : attempts);
    } catch (const net::ConnectionError&) {
      return std::nullopt;
    }
    // The instance has no role, or this is another cloud's service.
    const std::string role(trimmed(response.body.substr(0, response.body.find('\n'))));
    if (!response.ok() || role.empty() || net::escape(role, "+=,@") != role) return std::nullopt;
    request.url += role;
    return fetch_from("the instance's role " + quote(role), [&] {
      return parse_credentials(body_if_ok(net::send_with_retries(client_, call_, request)));
    });
  }

  const net::Call& call_;
  const net::Client& client_;
  const Settings& settings_;
  const std::string profile_;
};

}  // namespace

Credentials parse_credentials(std::string_view json) {
  const nlohmann::json answer = nlohmann::json::parse(json, nullptr, false);
  if (!answer.is_object()) throw RemoteError("its answer is not a JSON object");
  if (const auto version = answer.find("Version"); version != answer.end() && *version != 1)
    throw RemoteError("its answer's Version is not 1");
  const auto field = [&](const char* name) {
    const auto found = answer.find(name);
    return found != answer.end() && found->is_string() ? found->get<std::string>() : "";
  };
  return temporary_key(field("AccessKeyId"), field("SecretAccessKey"),
                       field(answer.contains("SessionToken") ? "SessionToken" : "Token"),
                       field("Expiration"));
}

Credentials find_credentials(const net::Call& call, const net::Client& client, const Settings& settings) {
  return Chain(call, client, settings).find();
}

}  // namespace mstore::remote::s3
