"""A deliberately naive second copy of the model, written from the equations: one sequence and one head at a time."""

import dataclasses
import math

import torch

SMALLEST_SCORE, SLOPE_FLOOR = 1e-6, 0.25


def rms(x, weight, eps):
    return x / torch.sqrt((x * x).mean(-1, keepdim=True) + eps) * weight


def rope(x, theta):
    tokens, width = x.shape
    half = width // 2
    angle = torch.tensor(
        [[position / theta ** (2 * pair / width) for pair in range(half)] for position in range(tokens)], dtype=x.dtype
    )
    turned = torch.complex(x[:, :half], x[:, half:]) * torch.polar(torch.ones_like(angle), angle)
    return torch.cat([turned.real, turned.imag], dim=1)


def allowed_pairs(tokens, window, documents):
    return torch.tensor(
        [
            [j <= i and (window is None or i - j < window) and documents[i] == documents[j] for j in range(tokens)]
            for i in range(tokens)
        ]
    )


def mixed(arch, w, context, memory):
    if arch.memory_mix == "lerp":
        return (1 - w("m_mix")) * context + w("m_mix") * memory
    return context + (w("m_mix") * memory if arch.memory_mix == "scale" else memory)


def kv_columns(arch, head):
    kv_head = head // (arch.num_heads // arch.num_kv_heads)
    return slice(kv_head * arch.head_dim, (kv_head + 1) * arch.head_dim)


def ngram_hash(seed, tokens):
    """`tokens` begins with the newest, and has -1 for one that is missing."""

    def scrambled(x):
        x = (x ^ x >> 15) * 0x21F0AAAD % 2**32
        x = (x ^ x >> 15) * 0x735A2D97 % 2**32
        return x ^ x >> 15

    state = scrambled(seed + 1)
    for token in tokens:
        state = scrambled(state ^ token + 1)
    return state


def ngram_rows(table, ids, documents, orders, first_seed=0):
    """For each order, the row of every position."""

    def token(i, back):
        return int(ids[i - back]) if i >= back and documents[i - back] == documents[i] else -1

    block, places = len(table) // len(orders), range(len(ids))
    return [
        table[[n * block + ngram_hash(first_seed + n, [token(i, k) for k in range(order)]) % block for i in places]]
        for n, order in enumerate(orders)
    ]


def memory_of(w, arch, rows, head):
    rows = rows[:, kv_columns(arch, head)]
    return rms(rows, w("m_norm"), arch.memory_norm_eps) if arch.memory_norm else rows


def engram(w, arch, layer, h, ids, documents):
    orders, eps = sorted(arch.engram_orders * arch.engram_heads), arch.norm_eps
    e = torch.cat(ngram_rows(w("table"), ids, documents, orders, (layer + 1) * len(orders)), dim=1)
    s = (rms(h, w("query_norm"), eps) * rms(e @ w("key_proj").T, w("key_norm"), eps)).sum(1) / math.sqrt(h.shape[1])
    # The value is the root's. Near zero, the slope is that of a straight line.
    root = s.sign() * s.abs().clamp(min=SMALLEST_SCORE).sqrt()
    sloped = torch.where(s.abs() < SLOPE_FLOOR, s / (2 * SLOPE_FLOOR**0.5), root)
    v = torch.sigmoid(sloped + (root - sloped).detach())[:, None] * (e @ w("value_proj").T)
    normed, taps, step = rms(v, w("conv_norm"), eps), w("conv").chunk(4), max(orders)

    def convolved(i):
        return sum(
            tap * normed[j] for tap, j in zip(taps, range(i, -1, -step), strict=False) if documents[j] == documents[i]
        )

    c = torch.stack([convolved(i) for i in range(len(ids))])
    return v + c * torch.sigmoid(c)


def per_layer(w, arch, embedding, h, ids):
    projected = rms(embedding @ w("input_proj").T / math.sqrt(arch.hidden_size), w("input_norm"), arch.norm_eps)
    p = (w("table")[ids] * math.sqrt(arch.per_layer_size) + projected) / math.sqrt(2)
    g = h @ w("input_gate").T
    gelu = g * (1 + torch.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))) / 2
    return rms((gelu * p) @ w("output_proj").T, w("output_norm"), arch.norm_eps)


def latent_attention(w, arch, x, allowed):
    width, rank, heads = arch.head_dim, arch.latent_size, []
    compressed = x @ w("kv_a_proj").T
    latent, rotary = (
        rms(compressed[:, :rank], w("kv_a_norm"), arch.norm_eps),
        rope(compressed[:, rank:], arch.rope_theta),
    )
    for to_q, to_kv in zip(w("q_proj").chunk(arch.num_heads), w("kv_b_proj").chunk(arch.num_heads), strict=True):
        q, (k, v) = x @ to_q.T, (latent @ to_kv.T).chunk(2, dim=1)
        scores = (q[:, :width] @ k.T + rope(q[:, width:], arch.rope_theta) @ rotary.T) / math.sqrt(len(to_q))
        heads.append(torch.softmax(scores.masked_fill(~allowed, -math.inf), dim=1) @ v)
    return torch.cat(heads, dim=1) @ w("o_proj").T


def linear_attention(w, arch, x, rows, documents):
    """One token at a time. `rows` is None in a layer without a table."""
    heads, width = arch.linear_value_heads or arch.num_heads, arch.linear_head_dim or arch.head_dim
    group, source = (
        heads // (arch.linear_key_heads or arch.num_kv_heads),
        "projection" if rows is None else arch.value_source,
    )

    def convolved(name):
        projected, taps = x @ w(f"{name}_proj").T, w(f"{name}_conv").T
        c = torch.stack(
            [
                sum(taps[i - j] * projected[j] for j in range(max(i - 3, 0), i + 1) if documents[j] == documents[i])
                for i in range(len(x))
            ]
        )
        return (c * torch.sigmoid(c)).view(len(x), -1, width)

    q, k = (convolved(name)[:, [head // group for head in range(heads)]] for name in "qk")
    v = convolved("v") if source == "projection" else k * (source == "key")
    if rows is not None:
        memory = rms(rows.view(v.shape), w("m_norm"), arch.memory_norm_eps) if arch.memory_norm else rows.view(v.shape)
        if arch.memory_gate == "key":
            memory = 2 * torch.sigmoid(k @ w("m_gate"))[..., None] * memory
        v = mixed(arch, w, v, memory)
    q, k = (own / torch.sqrt((own * own).sum(-1, keepdim=True) + 1e-6) for own in (q, k))
    kept = (1 + torch.exp(x @ w("decay_proj").T + w("decay_bias"))) ** -torch.exp(w("decay_log_scale"))
    out = delta_rule(q, k, v, kept, torch.sigmoid(x @ w("beta_proj").T), documents)
    gate = x @ w("gate").T
    return (rms(out, w("o_norm"), arch.norm_eps).flatten(1) * gate * torch.sigmoid(gate)) @ w("o_proj").T


def delta_rule(q, k, v, kept, beta, documents):
    """All are [tokens, heads, ...], and the state is [heads, values, keys]."""
    results = []
    for i in range(len(q)):
        if i == 0 or documents[i] != documents[i - 1]:
            state = v.new_zeros(*v.shape[1:], k.shape[2])
        state = kept[i, :, None, None] * state
        error = v[i, :, :, None] - state @ k[i, :, :, None]
        state = state + beta[i, :, None, None] * error @ k[i, :, None, :]
        results.append((state @ q[i, :, :, None])[..., 0] / math.sqrt(k.shape[2]))
    return torch.stack(results)


def swiglu(x, gate, up, down):
    return (x @ gate.T * torch.sigmoid(x @ gate.T) * (x @ up.T)) @ down.T


def experts(w, arch, x, routed):
    """Every expert takes every token. `routed` gets the router's logits, its scores and which experts were chosen."""
    logits = x @ w("router.weight").T
    scores = torch.sigmoid(logits) if arch.router == "sigmoid" else torch.softmax(logits, dim=1)
    ranked = scores + (w("router.choice_bias") if arch.balance == "bias" else 0)
    is_chosen = (ranked[:, None, :] > ranked[:, :, None]).sum(2) < arch.experts_per_token
    routed.append((logits, scores, is_chosen))
    shares = scores * is_chosen
    shares = arch.router_scale * (shares / shares.sum(1, keepdim=True) if arch.router_renormalise else shares)
    stacks = zip(shares.T, w("experts.gate_up_proj"), w("experts.down_proj"), strict=True)
    out = sum(share[:, None] * swiglu(x, *gate_up.chunk(2), down) for share, gate_up, down in stacks)
    if arch.shared_experts:
        out = out + swiglu(x, *(w(f"shared.{name}_proj.weight") for name in ("gate", "up", "down")))
    return out


def attention(w, arch, x, rows, allowed, target):
    """`target` is where the memory enters, and None in a layer without a table."""
    if arch.attention == "latent":
        return latent_attention(w, arch, x, allowed)
    width = arch.head_dim
    source = arch.value_source if target else "projection"
    heads = []
    for head in range(arch.num_heads):
        shared = kv_columns(arch, head)
        memory = memory_of(w, arch, rows, head) if target else None
        q, k = x @ w("q_proj")[head * width : (head + 1) * width].T, x @ w("k_proj")[shared].T
        if target and arch.memory_gate != "none":
            logit = k @ w("m_gate") if arch.memory_gate == "key" else x @ w("m_gate")[shared.start // width]
            memory = 2 * torch.sigmoid(logit)[:, None] * memory
        q = mixed(arch, w, q, memory) if target == "query" else q
        scoring = mixed(arch, w, k, memory) if target == "key" else k
        if arch.qk_norm:
            q, scoring = rms(q, w("q_norm"), arch.norm_eps), rms(scoring, w("k_norm"), arch.norm_eps)
        q, scoring = rope(q, arch.rope_theta), rope(scoring, arch.rope_theta)
        v = (
            x @ w("v_proj")[shared].T
            if source == "projection"
            else {"key": k, "rotated_key": scoring, "none": 0}[source]
        )
        v = mixed(arch, w, v, memory) if target == "value" else v
        out = torch.softmax((q @ scoring.T / math.sqrt(width)).masked_fill(~allowed, -math.inf), dim=1) @ v
        heads.append(mixed(arch, w, out, memory) if target == "output" else out)
    out = torch.cat(heads, dim=1)
    if arch.gate:
        out = out * torch.sigmoid(x @ w("gate").T)
    return out @ w("o_proj").T


def short_conv(w, x, documents):
    """examples/mixer.py."""
    values, input_gate, output_gate = (x @ w("inward.weight").T).chunk(3, dim=1)
    values = values * input_gate

    def convolved(i):
        places = (j for j in range(i, -1, -1) if documents[j] == documents[i])
        return sum(tap * values[j] for tap, j in zip(w("taps"), places, strict=False))

    return (output_gate * torch.stack([convolved(i) for i in range(len(x))])) @ w("outward.weight").T


def soft_experts(w, x, auxiliary_losses):
    """examples/feed_forward.py."""
    scores = x @ w("router.weight").T
    auxiliary_losses.append(1e-3 * scores.exp().sum(1).log() ** 2)
    experts = zip(scores.softmax(1).T, w("up"), w("down"), strict=True)
    return sum(share[:, None] * ((x @ up.T).clamp(min=0) ** 2 @ down.T) for share, up, down in experts)


def read(weights, name, arch, embedding, outputs):
    """What a sublayer sees of the embedding and the outputs before it."""
    if arch.residual == "sum":
        return embedding + sum(outputs)
    size = arch.attnres_block_size
    sources = torch.stack([embedding, *(sum(outputs[i : i + size]) for i in range(0, len(outputs), size))])
    shares = torch.softmax(rms(sources, 1, arch.norm_eps) @ weights[f"model.{name}.weight"], dim=0)
    return (shares[..., None] * sources).sum(0)


def logits(weights, arch, ids, documents=None, auxiliary_losses=None, routed=None):
    """`documents` numbers each token's document, where they must not see each other."""
    documents = documents or [0] * len(ids)
    embedding, outputs = weights["model.embeddings.weight"][ids], []
    for layer in range(arch.num_layers):

        def w(name, layer=layer):
            return weights[f"model.layers.{layer}.{name}.weight"]

        def attn(name):
            return w(f"attn.{name}")

        def of_plugin(place, layer=layer):
            return lambda name: weights[f"model.layers.{layer}.{place}.part.{name}"]

        kind = arch.layer_types[layer] if arch.layer_types else "sliding_attention" if arch.window else "full_attention"
        slides, is_linear = kind == "sliding_attention", kind == "linear_attention"
        has_mixer = arch.mixer and (arch.mixer_layers is None or layer in arch.mixer_layers)
        has_table = arch.attention == "memory" and (arch.memory_layers is None or layer in arch.memory_layers)
        has_table = has_table and not has_mixer and (arch.linear_memory or not is_linear)
        target = arch.memory_target if has_table else None
        added, rows = 0, attn("m_proj")[ids] if has_table else None
        if has_table and arch.ngram_orders and (arch.ngram_layers is None or layer in arch.ngram_layers):
            table = weights["model.m_ngrams.weight"] if arch.ngram_shared else attn("m_ngrams")
            rows = rows + sum(ngram_rows(table, ids, documents, arch.ngram_orders))
        if layer in (arch.engram_layers or ()):
            outputs.append(
                engram(lambda name: w(f"engram.{name}"), arch, layer, embedding + sum(outputs), ids, documents)
            )
        if target == "hidden":
            added = torch.cat([memory_of(attn, arch, rows, head) for head in range(arch.num_heads)], dim=1)
        h = read(weights, f"layers.{layer}.attn_res", arch, embedding, outputs) + added
        x = rms(h, w("attn_norm"), arch.norm_eps)
        if has_mixer:
            outputs.append(short_conv(of_plugin("attn"), x, documents))
        elif is_linear:
            outputs.append(linear_attention(attn, arch, x, rows, documents))
        else:
            allowed = allowed_pairs(len(ids), arch.window if slides else None, documents)
            own = dataclasses.replace(arch, rope_theta=(slides and arch.sliding_rope_theta) or arch.rope_theta)
            outputs.append(added + attention(attn, own, x, rows, allowed, target))
        x = rms(read(weights, f"layers.{layer}.mlp_res", arch, embedding, outputs), w("mlp_norm"), arch.norm_eps)
        if arch.feed_forward:
            outputs.append(soft_experts(of_plugin("mlp"), x, [] if auxiliary_losses is None else auxiliary_losses))
        elif arch.num_experts and layer >= arch.dense_layers:
            path = f"model.layers.{layer}.mlp."
            own_routed = [] if routed is None else routed.setdefault(f"{path}router", [])
            outputs.append(experts(lambda name, path=path: weights[path + name], arch, x, own_routed))
        else:
            outputs.append(swiglu(x, w("mlp.gate_proj"), w("mlp.up_proj"), w("mlp.down_proj")))
        if arch.per_layer_size:
            outputs.append(
                per_layer(lambda name: w(f"per_layer.{name}"), arch, embedding, embedding + sum(outputs), ids)
            )
    h = read(weights, "final_res", arch, embedding, outputs)
    head = weights["model.embeddings.weight" if arch.tie_embeddings else "lm_head.weight"]
    return rms(h, weights["model.norm.weight"], arch.norm_eps) @ head.T
