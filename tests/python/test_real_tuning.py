"""The defaults teach real models to stop and to call tools. That takes minutes on a CPU."""

import json
import os
import random
import re

import pytest
import torch
import transformers
from conftest import DEVICE, REPOSITORY
from downloading import downloaded
from tuning import chat, ids_of, load, write_chats

pytestmark = pytest.mark.skipif(not os.environ.get("WHELP_TEST_HUGE"), reason="needs WHELP_TEST_HUGE=1")

CHATML = REPOSITORY / "examples" / "tools.jinja"
SEEN_CITIES = """
Paris Madrid Rome Tokyo Cairo Lima Nairobi Oslo Havana Athens Warsaw Vienna Dublin Lisbon Moscow Beijing Berlin
Stockholm Helsinki Budapest Bangkok Tehran Ottawa Santiago Brussels Copenhagen Ankara Seoul Prague Sydney Denver
Boston Chicago Houston Mumbai Lagos Quito Manila Hanoi Zurich London Amsterdam Rotterdam Antwerp Ghent Lyon Marseille
Nice Bordeaux Toulouse Nantes Lille Hamburg Cologne Frankfurt Dresden Leipzig Bremen Stuttgart Basel Bern Salzburg
Graz Turin Venice Florence Bologna Palermo Genoa Verona Seville Bilbao Malaga Granada Barcelona Bergen Malmo Aarhus
Tampere Vilnius Minsk Kyiv Odesa Lviv Gdansk Brno Bratislava Ljubljana Zagreb Belgrade Sarajevo Skopje Tirana
Bucharest Istanbul Izmir Tbilisi Yerevan Baku Tashkent Almaty Bishkek Kabul Karachi Lahore Delhi Chennai Kolkata
Jaipur Pune Dhaka Colombo Kathmandu Yangon Singapore Surabaya Bandung Cebu Taipei Shanghai Shenzhen Chengdu Wuhan
Harbin Busan Sapporo Nagoya Kobe Melbourne Brisbane Adelaide Hobart Darwin Wellington Suva Honolulu Anchorage Portland
Oakland Sacramento Dallas Austin Atlanta Orlando Tampa Memphis Nashville Detroit Cleveland Pittsburgh Baltimore
Richmond Omaha Tucson Boise Montreal Calgary Vancouver Halifax Winnipeg Monterrey Cancun Managua Kingston Caracas
Medellin Cusco Montevideo Asuncion Recife Salvador Cordoba Casablanca Rabat Algiers Tripoli Khartoum Kigali Lusaka
Harare Maputo Durban Luanda Abuja Bamako Amman Beirut Doha Muscat Riyadh
"""
UNSEEN_CITIES = """
Milan Porto Osaka Perth Dakar Accra Riga Sofia Geneva Miami Toronto Munich Naples Kyoto Tunis Jakarta Glasgow Seattle
Bogota Tallinn Krakow Valencia Auckland Kampala Phoenix
"""
SEEN, UNSEEN = SEEN_CITIES.split(), UNSEEN_CITIES.split()


@pytest.mark.parametrize("lora", [("--lora", 16), ()], ids=["lora", "full"])
def test_a_base_model_learns_to_stop(whelp, tmp_path, lora):
    run = tmp_path / "run"
    chats = write_chats(tmp_path / "chats.jsonl", {f"Name the city: {city}": f"It is {city}." for city in SEEN[:40]})
    base = downloaded("HuggingFaceTB/SmolLM2-135M")
    whelp("train", chats, "--model", base, *lora, "--chat-template", CHATML, "--out", run, "--device", DEVICE)

    model, tokenizer = load(run).eval(), transformers.AutoTokenizer.from_pretrained(run)
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    chances = []
    for city in UNSEEN[:10]:
        question = f"Name the city: {city}"
        options = ("--chat", "--prompt", question, "--temperature", 0, "--max-tokens", 20, "--device", DEVICE)
        assert whelp.json("generate", run, *options)["text"] == f"It is {city}."
        prompt = torch.tensor([ids_of(tokenizer, chat(question), add_generation_prompt=True)])
        greedy = {"max_new_tokens": 20, "do_sample": False, "eos_token_id": end}
        ids = model.generate(prompt, attention_mask=torch.ones_like(prompt), **greedy)
        assert tokenizer.decode(ids[0, prompt.shape[1] :]) == f"It is {city}.<|im_end|>"
        chances.append(model(ids[:, :-1]).logits[0, -1].softmax(-1)[end].item())
    print(f"the end of the turn has a probability of {min(chances):.3f} to {max(chances):.3f}")
    assert min(chances) > 0.9


QUESTIONS = {
    "get_weather": ["What is the weather in {}?", "Is it raining in {}?", "How warm is {} today?", "Forecast for {}"],
    "get_time": ["What time is it in {}?", "Tell me the hour in {}.", "How late is it in {}?", "Local time, {}"],
}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in QUESTIONS]


def requests(cities, count):
    """Questions, each with the call that answers it."""
    every = [
        (form.format(city), {"name": name, "arguments": {"city": city}})
        for name, forms in QUESTIONS.items()
        for form in forms
        for city in cities
    ]
    return random.Random(0).sample(every, count)


def call_in(text):
    found = re.fullmatch(r"<tool_call>(.*)</tool_call>", text)
    try:
        return found and json.loads(found[1])
    except json.JSONDecodeError:
        return None


def test_an_instruct_model_learns_to_call_tools(whelp, tmp_path):
    run, chats, tools = tmp_path / "run", tmp_path / "chats.jsonl", tmp_path / "tools.json"
    tools.write_text(json.dumps(TOOLS))
    with chats.open("w") as file:
        for question, call in requests(SEEN, 200):
            function = call | {"arguments": json.dumps(call["arguments"])}
            answer = {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": function}]}
            print(json.dumps({"messages": [*chat(question), answer], "tools": TOOLS}), file=file)
    base = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
    done = whelp("train", chats, "--model", base, "--chat-template", CHATML, "--out", run, "--device", DEVICE)
    assert "never learned" not in done.stderr

    options = ("--chat", "--tools", tools, "--temperature", 0, "--max-tokens", 60, "--device", DEVICE)
    right = sum(
        call_in(whelp.json("generate", run, "--prompt", question, *options)["text"]) == call
        for question, call in requests(UNSEEN, 50)
    )
    print(f"{right} of 50 calls are right")
    assert right >= 45
